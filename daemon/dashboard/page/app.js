// Entry point of the dashboard: navigation, the header and the banners. Renders the page on every state change.

import { renderChallengeView } from "./activity.js";
import { confirmOwner, connectToDaemon, loadHistory, sendCommand } from "./daemon.js";
import { renderDemoControls } from "./demo.js";
import { h, patchChildren, renderButton } from "./dom.js";
import { renderEnrollView } from "./enrollment.js";
import { TRUST_STATES, formatDateTime, formatSentence, formatState } from "./format.js";
import { renderHistoryView, renderNowView } from "./monitoring.js";
import { addStateListener, state, updateState } from "./state.js";
import { getChartWidth } from "./timeline.js";

// The keys are the URL fragments.
const VIEWS = {
  now: { label: "Now", render: renderNowView },
  history: { label: "History", render: renderHistoryView },
  enrol: { label: "Enroll", render: renderEnrollView },
  challenge: { label: "Challenge", render: renderChallengeView },
};
const [header, main] = document.querySelectorAll("header, main");

function renderPage({ view, isConnected, status }) {
  if (isConnected === null) return;
  const stateName = isConnected ? status.state : "disconnected";
  const renderLink = ([name, { label }]) =>
    h("a", { href: `#${name}`, "aria-current": name === view && "page" }, label);
  const { label, render } = VIEWS[view];
  const hadTypingBox = document.getElementById("typing-box");
  document.title = `${TRUST_STATES[stateName].name} · stillme`;
  patchChildren(header, [
    h("h1", {}, "stillme"),
    h("nav", { "aria-label": "Views" }, Object.entries(VIEWS).map(renderLink)),
    h("span", { id: "badge", class: `badge ${stateName}`, role: "status" }, formatState(stateName)),
  ]);
  patchChildren(main, [...renderBanners(state), h("section", { key: view, "aria-label": label }, render(state))]);
  if (!hadTypingBox) document.getElementById("typing-box")?.focus();
}

// Renders the banners above every view. Each one is derived from `state`, and disappears with its cause.
function renderBanners(state) {
  if (!state.isConnected) return [state.isConnected === false && renderDisconnectedBanner()];
  return [
    renderFeedbackBanners(state),
    state.demo && renderDemoControls(state.demo),
    ...renderStatusBanners(state.status),
  ];
}

const renderBanner = (attributes, content, ...buttons) =>
  h(
    "div",
    { class: "banner", ...attributes },
    h("div", { class: "grow" }, content),
    h("div", { class: "buttons" }, buttons),
  );

function renderDisconnectedBanner() {
  return renderBanner({ id: "disconnected", class: "banner error", role: "alert" }, [
    h("b", {}, "The daemon is not responding, so no input is being verified."),
    " Start it with ",
    h("code", {}, "stillme run"),
    ", then open this page again with ",
    h("code", {}, "stillme dashboard"),
    ".",
  ]);
}

// Renders the responses to the user's last action. They are sticky, so that they are visible at any scroll position.
function renderFeedbackBanners({ error, dialog, isConfirmingOwner }) {
  return h(
    "div",
    { id: "feedback" },
    isConfirmingOwner &&
      renderBanner(
        { id: "confirming", role: "status" },
        "Enter your password at the system's prompt, which may be the lock screen.",
      ),
    error &&
      renderBanner(
        { id: "error", class: "banner error", role: "alert" },
        formatSentence(error.text),
        error.retry && renderButton("Confirm that it is you", () => confirmOwner(error.retry), { class: "primary" }),
        renderButton("Close", () => updateState({ error: null })),
      ),
    dialog &&
      renderBanner(
        { id: "dialog", role: "alertdialog", "aria-label": dialog.text },
        [
          dialog.text,
          dialog.details.length > 0 &&
            h(
              "ul",
              {},
              dialog.details.map((detail) => h("li", {}, detail)),
            ),
        ],
        renderButton(dialog.acceptLabel, dialog.onAccept, { class: "primary" }),
        renderButton("Not now", () => updateState({ dialog: null })),
      ),
  );
}

function renderStatusBanners({
  question,
  guest_until: guestEndSeconds,
  unprotected: unprotectedReason,
  policy_problem: policyProblem,
  waiting_settings: pendingSettings,
  store_problems: storeProblems,
}) {
  const sendAnswer = (reply) => sendCommand("answer", { reply }, () => reply === "yes" && (location.hash = "enrol"));
  return [
    question &&
      renderBanner(
        { id: "question" },
        "stillme locked the screen because it did not recognize you. Was that you?",
        renderButton("Yes, learn from me", () => sendAnswer("yes")),
        renderButton("No", () => sendAnswer("no")),
      ),
    guestEndSeconds &&
      renderBanner(
        { id: "guest" },
        `Guest mode is on until ${formatDateTime(guestEndSeconds)}. No input is verified or learned.`,
        renderButton("End guest mode", () => sendCommand("resume")),
      ),
    unprotectedReason &&
      !guestEndSeconds &&
      renderBanner({ id: "unprotected" }, `Armed, but not protecting: ${unprotectedReason}.`),
    policyProblem &&
      renderBanner({ id: "policy-problem" }, `Your administrator's policy cannot be read: ${policyProblem}`),
    pendingSettings.length > 0 &&
      renderBanner(
        { id: "pending-settings" },
        `These settings changes are not applied yet: ${pendingSettings.join("; ")}. Review them with "stillme config accept".`,
      ),
    storeProblems.length > 0 && renderBanner({ id: "store-problems" }, `Storage problem: ${storeProblems.join("; ")}.`),
  ];
}

function handleHashChange() {
  const view = Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "now";
  updateState({ view, error: null, dialog: null, finishedActivity: null });
  if (view === "history" && state.isConnected) loadHistory();
}

const updateChartWidth = () => updateState({ chartWidth: getChartWidth(main) });

addStateListener(renderPage);
addEventListener("hashchange", handleHashChange);
addEventListener("resize", updateChartWidth);
updateChartWidth();
handleHashChange();
connectToDaemon();
