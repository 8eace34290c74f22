// The Now view (trust state, live chart, readiness and sensors) and the History view.

import { LIVE_SPAN_SECONDS, loadHistory, sendCommand } from "./daemon.js";
import { h, memoizeRender, renderButton, renderCard, renderList, renderNote } from "./dom.js";
import {
  TRUST_STATES,
  formatCount,
  formatDateTime,
  formatModality,
  formatPercent,
  formatRecordingTime,
  formatSentence,
  formatTimeOfDay,
  getEventSeconds,
  hasTrustValue,
  isAlarmState,
} from "./format.js";
import { showDialog, state as currentState, updateState } from "./state.js";
import { isChangeEvent, renderChange, renderEpisodes, renderEvidence, renderTimeline } from "./timeline.js";

const MIN_CHART_SPAN_SECONDS = 120;
const MAX_LISTED_CHANGES = 6;
const PRIMARY_MODALITIES = ["keystroke", "mouse"];
const HEALTH_LABELS = {
  up: "✓ Working",
  waiting: "… Waiting",
  starting: "… Starting",
  partial: "! Partial",
  down: "✕ Down",
  off: "Off",
};
const LOCK_LABELS = { works: "Works", fails: "Fails", untried: "Not tested" };
const GUEST_DURATIONS_SECONDS = { "15 minutes": 900, "1 hour": 3600, "4 hours": 14400 };
const HISTORY_SPANS_DAYS = { "Last day": 1, "Last week": 7 };
// Names in `readiness.missing` that get a link to the Enroll view.
const PROBLEMS_FIXED_BY_ENROLLMENT = ["no sensor", "too little verified", "too many alarms"];

export function renderNowView(state) {
  const formatTime = state.demo ? formatRecordingTime : formatTimeOfDay;
  const changes = state.recentEvents.filter(isChangeEvent).slice(-MAX_LISTED_CHANGES).reverse();
  const changeRows = changes.map((event) => renderChange(event, formatTime));
  return [
    renderStateCard(state),
    state.isConnected && renderAlarmEvidenceCard(state),
    renderCard(
      { id: "live-chart" },
      h("h3", {}, "Trust and evidence"),
      renderLiveChart(state.recentEvents, state.chartWidth, state.nowSeconds),
    ),
    state.isConnected && state.readiness && renderReadinessCard(state),
    h(
      "div",
      { class: "columns" },
      renderCard({ id: "changes" }, h("h3", {}, "Changes"), renderList(changeRows, "No recent changes.")),
      renderCard(
        { id: "sensors" },
        h("h3", {}, "Sensors"),
        state.isConnected ? renderSensorList(state.status) : renderNote("Unknown."),
      ),
    ),
  ];
}

function renderStateCard(state) {
  const stateName = state.isConnected ? state.status.state : "disconnected";
  return renderCard(
    { id: "state-card", class: `card state-card ${stateName}` },
    h("span", { class: "symbol", "aria-hidden": "true" }, TRUST_STATES[stateName].symbol),
    h(
      "div",
      { class: "grow" },
      h("h2", { id: "state" }, TRUST_STATES[stateName].name),
      h("p", { id: "state-description", class: "muted" }, describeState(state, stateName)),
    ),
    hasTrustValue(stateName) &&
      h(
        "p",
        { class: "score" },
        h("b", { id: "trust" }, formatPercent(state.status.trust)),
        h("span", { class: "muted" }, "trust"),
      ),
    state.isConnected && !state.demo && renderControls(state),
  );
}

function describeState(state, stateName) {
  if (stateName === "learning") return describeLearningProblems(state) || TRUST_STATES.learning.description;
  if (isAlarmState(stateName)) return formatSentence(state.status.reason);
  const shouldShowReason = stateName === "paused" || stateName === "unknown";
  return `${TRUST_STATES[stateName].description} ${shouldShowReason ? formatSentence(state.status.reason ?? "") : ""}`;
}

// Returns the reasons why background enrollment makes no progress, or "" if there are none.
function describeLearningProblems({ status, enabled }) {
  if (!enabled.length) return "No sensor is on, so nothing is being learned.";
  const learningModalities = enabled.filter((modality) => status.sensors[modality].progress !== null);
  if (!learningModalities.length) return "Nothing is being learned, since the keyboard sensor is off.";
  const sensorProblems = learningModalities.flatMap((modality) => {
    const { health, detail, stalled: stallReason } = status.sensors[modality];
    if (health === "down" || health === "partial") return `The ${modality} sensor is ${health}: ${detail}.`;
    return stallReason ? `${formatModality(modality)} is not being learned, because ${stallReason}.` : [];
  });
  const keyboardProblems = learningModalities.includes("keystroke")
    ? []
    : ["Typing is not being learned, since the keyboard sensor is off."];
  return [...keyboardProblems, ...sensorProblems].join(" ");
}

function renderControls({ status, enabled }) {
  const isPaused = status.state === "paused";
  const hasPrimarySensor = PRIMARY_MODALITIES.some((modality) => enabled.includes(modality));
  const canTakeChallenge =
    status.state === "suspect" && ["pen", "voice"].every((modality) => status.sensors[modality]?.progress === 1);
  const startGuestMode = ({ target }) => {
    sendCommand("guest", { seconds: GUEST_DURATIONS_SECONDS[target.value] });
    target.selectedIndex = 0;
  };
  const guestOptions = ["Guest mode…", ...Object.keys(GUEST_DURATIONS_SECONDS)].map((label) => h("option", {}, label));
  return h(
    "div",
    { class: "buttons" },
    !hasPrimarySensor && h("a", { key: "enable", class: "button primary", href: "#enrol" }, "Turn a sensor on"),
    canTakeChallenge && h("a", { class: "button primary", href: "#challenge" }, "Take the challenge"),
    renderButton(isPaused ? "Resume" : "Pause", () => sendCommand(isPaused ? "resume" : "pause"), { key: "pause" }),
    h("select", { "aria-label": "Guest mode", onchange: startGuestMode }, guestOptions),
    renderButton(
      status.armed ? "Armed: disarm" : "Arm the lock",
      status.armed ? () => sendCommand("disarm") : armLock,
      { key: "arm" },
    ),
  );
}

// Arms the lock. Asks first if a readiness requirement is not met.
function armLock() {
  const problems = currentState.readiness.missing.map((problem) => problem.text);
  const warning = "stillme is not ready to be armed. It may lock you out, or fail to lock.";
  if (problems.length) showDialog(warning, "Arm anyway", () => sendCommand("arm"), problems);
  else sendCommand("arm");
}

function renderAlarmEvidenceCard({ status, recentEvents }) {
  const episode = recentEvents.findLast((event) => event.seq)?.episode;
  const alarm = recentEvents.findLast((event) => event.evidence && event.episode === episode);
  return (
    isAlarmState(status.state) &&
    alarm &&
    renderCard(
      { id: "alarm-evidence" },
      h("h3", {}, "The evidence that raised the alarm"),
      renderEvidence(alarm.evidence),
    )
  );
}

const renderLiveChart = memoizeRender((events, width, nowSeconds) => {
  if (!events[0]?.time) return renderTimeline(events, formatRecordingTime, width);
  const startSeconds = Math.max(
    nowSeconds - LIVE_SPAN_SECONDS,
    Math.min(getEventSeconds(events[0]), nowSeconds - MIN_CHART_SPAN_SECONDS),
  );
  return renderTimeline(events, formatTimeOfDay, width, startSeconds, nowSeconds);
});

function renderReadinessCard({ readiness, recentEvents, lockTestStartSeq }) {
  const { ready, advice, missing, days, hours, verified, alarms, overruled, lock, profiles } = readiness;
  const renderMetric = (value, label) =>
    h("p", { class: "metric" }, h("b", {}, value), h("span", { class: "muted" }, label));
  const renderProblem = ({ name, text }) =>
    h("li", {}, text, " ", PROBLEMS_FIXED_BY_ENROLLMENT.includes(name) && h("a", { href: "#enrol" }, "Go to Enroll"));
  const devices = `${describeDevices(profiles, "keystroke", "keyboard")}; ${describeDevices(profiles, "mouse", "mouse")}`;
  return renderCard(
    { id: "readiness" },
    h(
      "div",
      { class: "heading" },
      h("h3", { class: "grow" }, "Is it safe to arm?"),
      renderButton("Test the lock", startLockTest),
    ),
    h("p", { class: `status-text ${ready ? "pass" : "partial"}` }, h("b", {}, advice)),
    missing.length > 0 && h("ul", {}, missing.map(renderProblem)),
    lockTestStartSeq !== null &&
      h(
        "div",
        { id: "lock-test", role: "status" },
        renderLockTestResults(recentEvents.filter((event) => event.seq > lockTestStartSeq)),
      ),
    h(
      "div",
      { class: "metrics" },
      renderMetric(formatCount(days, "day"), `observed, with ${hours} h of use`),
      renderMetric(formatPercent(verified), "of that use verified"),
      renderMetric(
        formatCount(alarms, "time"),
        `it would have locked${overruled ? `; ${overruled} confirmed as you` : ""}`,
      ),
      renderMetric(LOCK_LABELS[lock], "the screen lock"),
    ),
    renderNote(`These figures cover the last two weeks. Known devices: ${devices}.`),
  );
}

function describeDevices(profiles, modality, deviceType) {
  const modalityProfiles = profiles.filter((profile) => profile.modality === modality);
  return (
    modalityProfiles.map((profile) => profile.sources.join(", ") || `any ${deviceType}`).join(", ") ||
    `no ${deviceType} yet`
  );
}

function startLockTest() {
  showDialog("This locks the screen now. Unlock it with your password, and return to this page.", "Lock now", () => {
    updateState({ lockTestStartSeq: currentState.recentEvents.findLast((event) => event.seq)?.seq ?? 0 });
    sendCommand("try-lock");
  });
}

// Renders the stages of the lock test, as shown by the daemon's `events` since the test started.
function renderLockTestResults(events) {
  const lockEvent = events.find((event) => event.action === "lock");
  if (lockEvent?.ok === false)
    return renderList([h("li", { class: "status-text fail" }, `✕ The lock failed: ${lockEvent.reason}.`)]);
  const stages = {
    "The screen locked.": lockEvent,
    "Capture stopped at the lock screen.": events.some((event) => event.state === "paused"),
    "The unlock required your password, and confirmed you.": events.some((event) => event.audit === "confirmed"),
  };
  const renderStage = ([text, hasPassed]) =>
    h("li", { class: hasPassed ? "status-text pass" : "muted" }, `${hasPassed ? "✓" : "… Not seen yet:"} ${text}`);
  return renderList(Object.entries(stages).map(renderStage));
}

function renderSensorList({ sensors, session }) {
  // `session` has the form "health: detail".
  const [health, ...detailParts] = session.split(": ");
  const lockRow = renderSensorRow("Screen lock", {
    health,
    detail: detailParts.join(": "),
    progress: null,
    stalled: null,
  });
  const sensorRows = Object.entries(sensors).map(([modality, sensor]) =>
    renderSensorRow(formatModality(modality), sensor),
  );
  return renderList([...sensorRows, lockRow]);
}

function renderSensorRow(label, { health, detail, progress, stalled: stallReason }) {
  const isLearning = progress !== null && progress < 1;
  const notes = [isLearning && `learning, ${formatPercent(progress)}`, stallReason, detail].filter(Boolean).join("; ");
  return h(
    "li",
    {},
    h("b", {}, label),
    h("span", { class: `badge ${health}` }, HEALTH_LABELS[health]),
    h("span", { class: "muted grow" }, formatSentence(notes)),
    isLearning && h("progress", { max: 1, value: progress, "aria-label": `${label} enrollment progress` }),
  );
}

export function renderHistoryView({ history, historyDays, chartWidth, demo }) {
  const spanButtons = Object.entries(HISTORY_SPANS_DAYS).map(([label, days]) =>
    renderButton(label, () => loadHistory(days), { "aria-pressed": String(days === historyDays) }),
  );
  return [
    renderCard(
      { id: "history-chart" },
      h(
        "div",
        { class: "heading" },
        h("h2", { class: "grow" }, "History"),
        !demo && h("div", { class: "buttons" }, spanButtons),
      ),
      history ? renderHistoryChart(history, chartWidth, historyDays) : renderNote("Loading."),
    ),
    renderCard({ id: "alarms" }, h("h3", {}, "Alarms and their evidence"), history && renderHistoryEpisodes(history)),
  ];
}

// The demo has no wall clock, so its history has no end time.
const getTimeFormatter = (history) => (history.endSeconds ? formatDateTime : formatRecordingTime);

const renderHistoryChart = memoizeRender((history, width, days) => {
  const timeRange = history.endSeconds ? [history.endSeconds - 86400 * days, history.endSeconds] : [];
  return renderTimeline(history.events, getTimeFormatter(history), width, ...timeRange);
});

const renderHistoryEpisodes = memoizeRender((history) => renderEpisodes(history, getTimeFormatter(history)));
