// Renders a sequence of events, for both the dashboard and the replay report: the chart of states, trust and scores,
// and the lists of changes and alarm episodes.

import { h, renderList, renderNote } from "./dom.js";
import {
  MODALITY_LABELS,
  TRUST_STATES,
  formatCount,
  formatDuration,
  formatLlr,
  formatModality,
  formatPercent,
  formatSentence,
  formatState,
  getEventSeconds,
  hasTrustValue,
  isAlarmState,
} from "./format.js";

// In CSS pixels.
const CARD_MARGINS = 70;
const PLOT_LEFT = 56;
const PLOT_TOP = 22;
const PLOT_HEIGHT = 120;
const LANE_HEIGHT = 38;
const COLUMN_WIDTH = 4;

const FULL_SCALE_LLR = 6;
const LEGEND =
  "Bars above a line are evidence for the owner, and bars below it are evidence against. Typing and mouse bars " +
  "cover longer intervals than an alarm needs, so each alarm lists its own evidence. Where the chart is blank, " +
  "stillme was not running.";
const FLAW_LABELS = {
  machine: "looks machine-generated",
  repeat: "repeats earlier input",
  unusable: "cannot be verified",
};

// Returns the width in pixels of a chart in a card that fills `container`.
export const getChartWidth = (container) => container.clientWidth - CARD_MARGINS;

// Renders the chart from `startSeconds` to `endSeconds`, which default to the span of `events`.
export function renderTimeline(
  events,
  formatTime,
  width,
  startSeconds = events[0] && getEventSeconds(events[0]),
  endSeconds = events[0] && getEventSeconds(events.at(-1)) + 1,
) {
  if (!events.length) return renderNote("No events yet.");
  const scale = {
    x: (seconds) =>
      PLOT_LEFT + ((width - PLOT_LEFT - 8) * Math.max(seconds - startSeconds, 0)) / (endSeconds - startSeconds),
    y: (trust) => PLOT_TOP + PLOT_HEIGHT * (1 - trust),
  };
  const renderGridline = (y, label) => [
    h("line", { class: "gridline", x1: PLOT_LEFT, x2: width, y1: y, y2: y }),
    h("text", { x: 0, y: y + 4 }, label),
  ];
  const scores = events.filter((event) => event.kind === "score" && getEventSeconds(event) >= startSeconds);
  const scoresByModality = Object.groupBy(scores, (score) => score.modality);
  const modalities = Object.keys({ ...MODALITY_LABELS, ...scoresByModality }).filter((name) => scoresByModality[name]);
  const getBaselineY = (laneIndex) => PLOT_TOP + PLOT_HEIGHT + 8 + LANE_HEIGHT * (laneIndex + 0.5);
  const height = getBaselineY(modalities.length) + 3;
  const intervals = computeStateIntervals(events, endSeconds).filter((interval) => interval.endSeconds >= startSeconds);
  // In drawing order, so that alarms are on top.
  const layers = [
    intervals.filter((interval) => !isAlarmState(interval.state)),
    intervals.filter((interval) => interval.state === "suspect"),
    intervals.filter((interval) => interval.state === "untrusted"),
  ];
  const tickFractions = width < 400 ? { start: 0, end: 1 } : { start: 0, middle: 0.5, end: 1 };
  const ticks = Object.entries(tickFractions).map(([anchor, fraction]) => {
    const seconds = startSeconds + fraction * (endSeconds - startSeconds);
    return h("text", { x: scale.x(seconds), y: height - 4, "text-anchor": anchor }, formatTime(seconds));
  });
  const renderLane = (modality, laneIndex) => {
    const baselineY = getBaselineY(laneIndex);
    const bars = renderScoreBars(scoresByModality[modality], baselineY, scale, formatTime);
    return h("g", {}, renderGridline(baselineY, formatModality(modality)), bars);
  };
  const chart = h(
    "svg",
    {
      class: "timeline",
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": `Trust over time, ending ${events.at(-1).state}`,
    },
    h(
      "g",
      {},
      [0, 0.5, 1].map((trust) => renderGridline(scale.y(trust), formatPercent(trust))),
      ticks,
    ),
    layers.map((layer) =>
      h(
        "g",
        {},
        layer.map((interval) => renderStateBand(interval, scale, formatTime)),
      ),
    ),
    renderTrustLine(intervals, scale),
    modalities.map(renderLane),
  );
  return h("div", {}, chart, modalities.length > 0 && renderNote(LEGEND));
}

// Groups `events` into intervals of one trust state. The time from a stop, or from the last event before a crash, to
// the next start is in no interval.
function computeStateIntervals(events, endSeconds) {
  const intervals = [];
  let openInterval = null;
  // A command that is executed without a daemon has seq 0 and no meaningful state.
  for (const event of events.filter(({ seq }) => seq)) {
    const seconds = getEventSeconds(event);
    if (event.audit === "started") openInterval = null;
    if (openInterval) openInterval.endSeconds = seconds;
    if (openInterval?.state !== event.state) {
      openInterval = { state: event.state, startSeconds: seconds, endSeconds: seconds, events: [] };
      intervals.push(openInterval);
    }
    openInterval.events.push(event);
    if (event.audit === "stopped") openInterval = null;
  }
  if (openInterval) openInterval.endSeconds = Math.max(endSeconds, openInterval.endSeconds);
  return intervals;
}

function renderStateBand({ state, startSeconds, endSeconds }, scale, formatTime) {
  const x = scale.x(startSeconds);
  const width = scale.x(endSeconds) - x;
  const title = h("title", {}, `${formatState(state)} from ${formatTime(startSeconds)}`);
  const label = width > 84 ? formatState(state) : width > 10 || state === "untrusted" ? TRUST_STATES[state].symbol : "";
  // A short alarm is drawn as a marker with a minimum width, so that it stays visible in a chart of several days.
  const isMarker = isAlarmState(state) && width < 10;
  const attributes = isMarker
    ? { class: `marker ${state}`, x: x - 1.5, width: Math.max(width, 3) }
    : { class: `band ${state}`, x, width };
  return [
    h("rect", { ...attributes, y: PLOT_TOP, height: PLOT_HEIGHT }, title),
    label && h("text", { class: `label ${state}`, x: x + (isMarker ? -4 : 2), y: PLOT_TOP - 7 }, label),
  ];
}

function renderTrustLine(intervals, scale) {
  const formatPath = ({ startSeconds, endSeconds, events }) => {
    const steps = events.map((event) => `H${scale.x(getEventSeconds(event))}V${scale.y(event.trust)}`);
    return `M${scale.x(startSeconds)} ${scale.y(events[0].trust)}${steps.join("")}H${scale.x(endSeconds)}`;
  };
  const isVisible = ({ state, startSeconds, endSeconds }) =>
    hasTrustValue(state) && scale.x(endSeconds) - scale.x(startSeconds) >= COLUMN_WIDTH;
  return h("path", { class: "trust-line", d: intervals.filter(isVisible).map(formatPath).join("") });
}

// Renders up to two bars per column: the median LLR if it is positive, and the minimum LLR if it is not.
function renderScoreBars(scores, baselineY, scale, formatTime) {
  const columns = Map.groupBy(scores, (score) => Math.floor(scale.x(getEventSeconds(score)) / COLUMN_WIDTH));
  return [...columns].flatMap(([columnIndex, columnScores]) => {
    const sortedScores = columnScores.filter((score) => !score.flaw).sort((left, right) => left.llr - right.llr);
    const [minimum, median] = [sortedScores[0], sortedScores[sortedScores.length >> 1]];
    const visibleScores = sortedScores.length
      ? [median.llr > 0 && median, minimum.llr <= 0 && minimum]
      : [columnScores[0]];
    return visibleScores.filter(Boolean).map((score) => {
      const fraction = Math.min(Math.abs(score.llr), FULL_SCALE_LLR) / FULL_SCALE_LLR;
      const height = Math.max(1.5, fraction * (LANE_HEIGHT / 2 - 2));
      const colorClass = score.flaw ? "ignored" : getLlrClass(score.llr);
      const bounds = {
        x: COLUMN_WIDTH * columnIndex,
        y: score.llr > 0 ? baselineY - height : baselineY,
        width: COLUMN_WIDTH - 1,
        height,
      };
      const title = `${formatLlr(score.llr)} at ${formatTime(getEventSeconds(score))}${score.flaw ? ", not counted" : ""}`;
      return h("rect", { class: `bar ${colorClass}`, ...bounds }, h("title", {}, title));
    });
  });
}

const getLlrClass = (llr) => (llr > 0 ? "positive" : "negative");

// Renders the alarm episodes, newest first. An episode lasts from the first alarm until the owner is trusted again.
export function renderEpisodes({ events, omitted: omittedCount }, formatTime) {
  const changes = events.filter((event) => event.episode && isChangeEvent(event));
  const episodes = [...Map.groupBy(changes, (event) => event.episode)].reverse();
  return h(
    "div",
    { class: "episodes" },
    episodes.length
      ? episodes.map(([id, episodeEvents]) => renderEpisode(id, episodeEvents, formatTime))
      : renderNote("No alarms."),
    omittedCount > 0 &&
      renderNote(`Too many events to show. Omitted: the first ${formatCount(omittedCount, "event")}.`),
  );
}

function renderEpisode(id, events, formatTime) {
  const [firstEvent, lastEvent] = [events[0], events.at(-1)];
  const peakEvent = events.find((event) => event.kind === "state" && event.state === lastEvent.peak) ?? firstEvent;
  const durationSeconds = getEventSeconds(lastEvent) - getEventSeconds(firstEvent);
  const durationText =
    lastEvent.finding === "closed" ? `Ended after ${formatDuration(durationSeconds)}.` : "Not ended.";
  const notes = h("span", { class: "muted" }, [describeLockResult(events), durationText].filter(Boolean).join(" "));
  const time = h("time", {}, formatTime(getEventSeconds(peakEvent)));
  return h(
    "details",
    { key: id },
    h("summary", {}, time, " ", renderStateBadge(lastEvent.peak), " ", formatSentence(peakEvent.reason), " ", notes),
    renderList(events.map((event) => renderChange(event, formatTime, renderEvidence(event.evidence)))),
  );
}

function describeLockResult(episodeEvents) {
  const lockEvent = episodeEvents.findLast((event) => event.action === "lock");
  if (lockEvent) return lockEvent.ok ? "The screen was locked." : "The lock failed.";
  const alarm = episodeEvents.find((event) => event.state === "untrusted");
  return (
    alarm?.time &&
    (alarm.armed
      ? `Not locked: ${alarm.unprotected ?? "no lock was recorded"}.`
      : "Not locked, since stillme was not armed.")
  );
}

// Returns whether `event` belongs in a list of changes: a state change, an audit event, a lock or a failed action.
export const isChangeEvent = (event) =>
  event.kind === "state" ||
  event.kind === "audit" ||
  (event.kind === "action" && (event.action === "lock" || !event.ok));

export function renderChange(event, formatTime, details) {
  const seconds = getEventSeconds(event);
  return h(
    "li",
    { key: `${event.seq} ${seconds}` },
    h("time", {}, formatTime(seconds)),
    event.kind === "state" && renderStateBadge(event.state),
    h("span", { class: "grow" }, describeChange(event)),
    details,
  );
}

function describeChange(event) {
  if (event.action === "lock")
    return event.ok ? `✓ ${formatSentence(event.reason)}` : `✕ The lock failed: ${event.reason}.`;
  return formatSentence(event.ok === false && event.action ? `${event.action} failed: ${event.reason}` : event.reason);
}

export const renderStateBadge = (stateName) => h("span", { class: `badge ${stateName}` }, formatState(stateName));

// Renders the pieces of an alarm's evidence, below each modality's weighted sum of LLRs.
export function renderEvidence(pieces) {
  if (!pieces) return null;
  const piecesByModality = Object.groupBy(
    pieces.filter((piece) => !piece.flaw),
    (piece) => piece.modality,
  );
  const totals = Object.entries(piecesByModality).map(([modality, modalityPieces]) => {
    const totalLlr = modalityPieces.reduce((sum, piece) => sum + piece.llr * piece.weight, 0);
    return h("li", {}, h("span", {}, `${formatModality(modality)}, total`), renderLlr(totalLlr));
  });
  return h("ul", { class: "rows evidence" }, pieces.length > 1 && totals, pieces.map(renderEvidencePiece));
}

function renderEvidencePiece({ ago: ageSeconds, modality, llr, weight, flaw, idle: idleSeconds }) {
  const notes = [!flaw && `weight ${weight}`, idleSeconds && `after ${formatDuration(idleSeconds)} of inactivity`];
  return h(
    "li",
    {},
    h("time", {}, ageSeconds ? `${formatDuration(ageSeconds)} before` : "Last"),
    h("span", {}, formatModality(modality)),
    flaw ? h("b", {}, FLAW_LABELS[flaw] ?? flaw) : renderLlr(llr),
    h("span", { class: "muted" }, notes.filter(Boolean).join(", ")),
  );
}

const renderLlr = (llr) =>
  h("b", { class: `status-text ${getLlrClass(llr)}` }, `${formatLlr(llr)} ${llr > 0 ? "for" : "against"} the owner`);
