// Demo playback: updates the state from simulated scenes instead of a daemon, and renders the playback controls.

import { h, renderButton } from "./dom.js";
import { state, updateState } from "./state.js";

const SCENE_DURATION_MS = 5000;
const MAX_EVENT_INTERVAL_MS = 700;
const PAUSE_BETWEEN_SCENES_MS = 2500;

let scenes = []; // [caption, events] pairs
let timeoutId;

export function startDemo(facts) {
  scenes = facts.scenes;
  Object.assign(state, { isConnected: true, modalities: facts.modalities, enabled: Object.keys(facts.modalities) });
  seekDemo(0, 0, true);
}

// Displays all scenes before `sceneIndex`, and the first `eventCount` events of that scene.
function seekDemo(sceneIndex, eventCount, shouldPlay) {
  const [, sceneEvents] = scenes[sceneIndex];
  const earlierEvents = scenes.slice(0, sceneIndex).flatMap(([, events]) => events);
  const recentEvents = [...earlierEvents, ...sceneEvents.slice(0, eventCount)];
  const hasEnded = sceneIndex === scenes.length - 1 && eventCount >= sceneEvents.length;
  const demo = { sceneIndex, eventCount, isPlaying: shouldPlay && !hasEnded, hasEnded };
  updateState({ demo, recentEvents, history: { events: recentEvents }, status: computeStatus(recentEvents) });
  clearTimeout(timeoutId);
  if (!demo.isPlaying) return;
  if (eventCount < sceneEvents.length) {
    const delayMs = Math.min(SCENE_DURATION_MS / sceneEvents.length, MAX_EVENT_INTERVAL_MS);
    timeoutId = setTimeout(seekDemo, delayMs, sceneIndex, eventCount + 1, true);
  } else {
    timeoutId = setTimeout(seekDemo, PAUSE_BETWEEN_SCENES_MS, sceneIndex + 1, 0, true);
  }
}

// Returns the status that a daemon would report after `events`.
function computeStatus(events) {
  const sensors = Object.fromEntries(
    Object.keys(state.modalities).map((name) => [name, { health: "up", detail: "simulated", progress: 0 }]),
  );
  for (const { modality, progress } of events) if (progress) sensors[modality].progress = progress;
  const { state: stateName = "learning", trust = 0.5 } = events.at(-1) ?? {};
  const reason = events.findLast((event) => event.kind === "state")?.reason;
  return {
    state: stateName,
    trust,
    reason,
    sensors,
    session: "up: simulated",
    waiting_settings: [],
    store_problems: [],
  };
}

export function renderDemoControls({ sceneIndex, eventCount, isPlaying, hasEnded }) {
  const seekScene = (index) => seekDemo(index, isPlaying ? 0 : Infinity, isPlaying);
  const togglePlayback = () => seekDemo(sceneIndex, eventCount, !isPlaying);
  const [caption] = scenes[sceneIndex];
  const label = `Simulated people, real models. Scene ${sceneIndex + 1} of ${scenes.length}. `;
  return h(
    "div",
    { id: "demo-controls", class: "banner" },
    h("p", { class: "grow" }, h("span", { class: "muted" }, label), caption),
    h(
      "div",
      { class: "buttons" },
      renderButton("Back", () => seekScene(sceneIndex - 1), { disabled: !sceneIndex }),
      renderButton(isPlaying ? "Pause the demo" : "Play", togglePlayback, { key: "play", disabled: hasEnded }),
      renderButton("Next", () => seekScene(sceneIndex + 1), { disabled: sceneIndex === scenes.length - 1 }),
      renderButton("Replay", () => seekDemo(0, 0, true)),
    ),
  );
}
