// Entry point of the replay report. report.py concatenates this module and its imports into one script, so their
// top-level names must be unique, and they cannot use `import ... as`.

import { h, patchChildren, renderCard, renderList } from "./dom.js";
import { formatRecordingTime } from "./format.js";
import {
  getChartWidth,
  isChangeEvent,
  renderChange,
  renderEpisodes,
  renderStateBadge,
  renderTimeline,
} from "./timeline.js";

const recordings = JSON.parse(document.getElementById("data").textContent);

function renderRecording(recording, chartWidth) {
  const { name, events } = recording;
  const changes = events.filter(isChangeEvent).map((event) => renderChange(event, formatRecordingTime));
  return renderCard(
    {},
    h(
      "div",
      { class: "heading" },
      h("h2", { class: "grow" }, name),
      renderStateBadge(events.at(-1)?.state ?? "unknown"),
    ),
    renderTimeline(events, formatRecordingTime, chartWidth),
    h("h3", {}, "Alarms and their evidence"),
    renderEpisodes(recording, formatRecordingTime),
    h("h3", {}, "Changes"),
    renderList(changes, "The state never changed."),
  );
}

function renderReport() {
  const main = document.querySelector("main");
  patchChildren(
    main,
    recordings.map((recording) => renderRecording(recording, getChartWidth(main))),
  );
}

addEventListener("resize", renderReport);
renderReport();
