// Live activities, which are enrollments and challenges: the Challenge view, the input panel and its pen pad.

import { sendCommand, sendRequest } from "./daemon.js";
import { h, renderButton, renderCard, renderNote } from "./dom.js";
import { formatLlr, formatModality, formatSentence } from "./format.js";
import { showDialog, updateState } from "./state.js";

const RESULT_LABELS = {
  pass: "✓ Passed",
  fail: "✕ Failed",
  inconclusive: "? Inconclusive",
  enrolled: "✓ Enrolled",
  stopped: "! Stopped",
};
const PEN_PROMPTS = [
  "The market opens at eight, and the best plums go first.",
  "Bring a warm jacket, because the evenings are getting cold.",
  "Our train was delayed for twenty minutes just outside the city.",
  "He fixed the wobbly table with a folded piece of card.",
  "Six quiet pupils were drawing maps of the frozen lake.",
];
const UPLOAD_DELAY_MS = 100;
const MAX_POINTS_PER_REQUEST = 2000;

const pendingPoints = [];
let uploadPromise = null;
let isPenDown = false;

export const getRunningActivity = ({ status }) => (status?.activity?.result === null ? status.activity : null);

export function renderChallengeView(state) {
  const activity = getRunningActivity(state);
  return [
    renderCard(
      {},
      h("h2", {}, "Write it while you say it"),
      renderNote(
        "Write the whole text, and say each word as you write it. Your handwriting and voice are compared with your ",
        "signatures; the words themselves are not checked. Passing restores trust, unless the state is untrusted. ",
        "It never unlocks a screen.",
      ),
      state.isConnected &&
        (activity?.kind === "challenge"
          ? renderActivityPanel(activity, state.padClearCount)
          : renderChallengeStart(state)),
    ),
    state.finishedActivity?.kind === "challenge" && renderResultCard(state.finishedActivity),
  ];
}

// Renders the start button, or the list of modalities that must be enrolled first.
function renderChallengeStart(state) {
  const missingModalities = ["pen", "voice"].filter((modality) => state.status.sensors[modality].progress !== 1);
  if (missingModalities.length) {
    return h(
      "p",
      {},
      `Enroll your ${missingModalities.join(" and ")} first. `,
      h("a", { href: "#enrol" }, "Go to Enroll"),
    );
  }
  const enrollment = getRunningActivity(state);
  const startChallenge = () => sendCommand("challenge");
  const askToDiscardEnrollment = () => {
    const warning = `${formatModality(enrollment.modality)} is being enrolled, and the challenge would discard that enrollment.`;
    showDialog(warning, "Discard it and start", () => sendCommand("cancel", {}, startChallenge));
  };
  return renderButton("Start the challenge", enrollment ? askToDiscardEnrollment : startChallenge, {
    id: "start-challenge",
    class: "primary",
  });
}

export function renderActivityPanel(activity, padClearCount) {
  const usesModality = (modality) => activity.kind === "challenge" || activity.modality === modality;
  const promptText = activity.modality === "pen" ? PEN_PROMPTS[padClearCount % PEN_PROMPTS.length] : activity.text;
  const finishActivity = async () => {
    await uploadPromise;
    sendCommand("finish");
  };
  return h(
    "div",
    { id: "activity", key: activity.number, class: "stack" },
    promptText && h("p", { id: "prompt", class: "prompt", "aria-live": "polite" }, promptText),
    activity.modality === "keystroke" && renderTypingBox(),
    usesModality("voice") &&
      h(
        "label",
        { class: "gauge" },
        "Microphone",
        h("progress", { id: "microphone-level", max: 1, value: activity.level }),
      ),
    usesModality("pen") && renderPad(padClearCount),
    h(
      "div",
      { class: "buttons" },
      renderButton("Finish", finishActivity, { id: "finish", class: "primary" }),
      renderButton("Cancel", () => sendCommand("cancel")),
    ),
  );
}

export function renderResultCard({ result, reason, llr, pen_llr: penLlr, voice_llr: voiceLlr }) {
  return renderCard(
    { id: "result", class: `card result ${result}`, role: "status" },
    h("h2", {}, RESULT_LABELS[result]),
    h("p", {}, formatSentence(reason)),
    llr !== null &&
      renderNote(`Handwriting ${formatLlr(penLlr)}, voice ${formatLlr(voiceLlr)}, combined ${formatLlr(llr)}.`),
  );
}

// The text area holds the keyboard focus during enrollment; otherwise a space would activate a focused button.
function renderTypingBox() {
  return h("textarea", {
    id: "typing-box",
    rows: 5,
    spellcheck: "false",
    autocomplete: "off",
    "aria-label": "Type here",
    placeholder: "Write about your day, here or in any other program. This text is not stored or sent.",
  });
}

// `clearCount` is the key of the canvas, so incrementing it replaces the canvas with a blank one.
function renderPad(clearCount) {
  return h(
    "div",
    { id: "pad-container" },
    h("canvas", {
      id: "pad",
      key: clearCount,
      "aria-label": "Writing pad",
      onpointerdown: handlePointerDown,
      onpointermove: handlePointerMove,
      onpointerup: handlePointerUp,
      onpointercancel: handlePointerUp,
    }),
    h(
      "div",
      { class: "heading" },
      renderNote("Write here with a pen. Cleared writing still counts."),
      renderButton("Clear", () => updateState({ padClearCount: clearCount + 1 })),
    ),
  );
}

function handlePointerDown(event) {
  if (event.pointerType !== "pen")
    return updateState({ error: { text: "the pad accepts only a pen, not a mouse or a finger" } });
  if (event.button !== 0) return;
  event.target.setPointerCapture(event.pointerId);
  getDrawingContext(event.target).beginPath();
  isPenDown = true;
  recordPenPoints(event, true);
}

const handlePointerMove = (event) => recordPenPoints(event, true);
const handlePointerUp = (event) => recordPenPoints(event, false);

// Draws the points of a pointer event, and queues them for upload in the field order of PenPoint in backend.py.
function recordPenPoints(event, isDown) {
  if (!isPenDown || event.pointerType !== "pen") return;
  const context = getDrawingContext(event.target);
  const bounds = event.target.getBoundingClientRect();
  // The browser coalesces moves into one event per frame, and the model needs the timing of the original events.
  const coalescedEvents = event.type === "pointermove" ? event.getCoalescedEvents() : [];
  for (const point of coalescedEvents.length ? coalescedEvents : [event]) {
    const [x, y] = [point.clientX - bounds.left, point.clientY - bounds.top];
    pendingPoints.push([point.timeStamp / 1000, x, y, isDown, point.pressure, point.tiltX, point.tiltY]);
    context.lineTo(x, y);
  }
  context.stroke();
  isPenDown = isDown;
  uploadPromise ??= uploadPendingPoints();
}

// Returns the 2D context of `canvas`, after resizing its bitmap to the displayed size if they differ.
function getDrawingContext(canvas) {
  const context = canvas.getContext("2d");
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  if (!canvas.hasAttribute("width") || canvas.width !== width) {
    Object.assign(canvas, { width, height: canvas.clientHeight * devicePixelRatio });
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { lineWidth: 2, lineJoin: "round", strokeStyle: getComputedStyle(canvas).color });
  }
  return context;
}

// Sends one request at a time, so that the daemon receives the points in order.
async function uploadPendingPoints() {
  await new Promise((resolve) => setTimeout(resolve, UPLOAD_DELAY_MS));
  while (pendingPoints.length) await sendRequest("pen", pendingPoints.splice(0, MAX_POINTS_PER_REQUEST));
  uploadPromise = null;
}
