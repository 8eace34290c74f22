// The Enroll view: a card per sensor with its consent, progress and profiles, and a card for pairing phones.

import { getRunningActivity, renderActivityPanel, renderResultCard } from "./activity.js";
import { sendCommand } from "./daemon.js";
import { h, renderButton, renderCard, renderList, renderNote } from "./dom.js";
import { formatModality, formatSentence } from "./format.js";
import { showDialog, updateState } from "./state.js";

const INSTRUCTIONS = {
  keystroke: "Type as you usually do.",
  mouse: "Point and click as you usually do, in any program.",
  gait: "Pair your phone below, put it in your pocket and walk.",
  voice: "Read each sentence aloud, where nobody else is talking.",
  pen: "Copy the text in your usual handwriting, on the pad or your tablet. Clear the pad for the next text.",
};
// What an additional profile of each modality is for.
const PROFILE_NOUNS = {
  keystroke: "keyboard",
  mouse: "mouse",
  gait: "pocket",
  voice: "microphone",
  pen: "hand or pen",
};
const INVITATION_FIELDS = ["host", "port", "tls", "username", "password", "topic", "certificate"];

export function renderEnrollView(state) {
  if (!state.isConnected) return [];
  const sensorCards = Object.keys(state.modalities).map((modality) => renderSensorCard(state, modality));
  return [h("div", { class: "columns" }, sensorCards), state.enabled.includes("gait") && renderPhonesCard(state)];
}

function renderSensorCard(state, modality) {
  const sensor = state.status.sensors[modality];
  const activity = getRunningActivity(state);
  const enrollment = activity?.modality === modality && activity;
  const isEnabled = state.enabled.includes(modality);
  const isEnrolled = sensor.progress === 1;
  const [badgeClass, badgeText] = !isEnabled
    ? ["off", "Off"]
    : isEnrolled
      ? ["enrolled", "✓ Enrolled"]
      : ["learning", "On, not enrolled yet"];
  const profiles = state.readiness?.profiles.filter((profile) => profile.modality === modality) ?? [];
  const profileRows = profiles.map((profile) => renderProfileRow(profile, profiles.length));
  const renderConsent = () => [
    renderNote(state.modalities[modality].consent),
    renderButton("I agree, turn it on", () => sendCommand("enable", { modality }), { class: "primary" }),
  ];
  const renderEnrollment = () => [
    (enrollment || !isEnrolled) && h("p", {}, INSTRUCTIONS[modality] ?? "Work as usual."),
    renderProgress(modality, state.modalities[modality], sensor, enrollment),
    enrollment
      ? renderActivityPanel(enrollment, state.padClearCount)
      : [
          profileRows.length > 0 && renderList(profileRows),
          renderSensorButtons(modality, isEnrolled, Boolean(activity)),
        ],
  ];
  return renderCard(
    { id: `sensor-${modality}`, class: `card ${enrollment ? "wide" : ""}` },
    h(
      "div",
      { class: "heading" },
      h("h3", { class: "grow" }, formatModality(modality)),
      h("span", { class: `badge ${badgeClass}` }, badgeText),
    ),
    isEnabled ? renderEnrollment() : renderConsent(),
    state.finishedActivity?.modality === modality && renderResultCard(state.finishedActivity),
  );
}

// Renders the progress of the live `enrollment` if there is one, and otherwise that of background enrollment.
function renderProgress(modality, { unit, needed: requiredCount }, sensor, enrollment) {
  const [fraction, stallReason] = enrollment
    ? [enrollment.progress, enrollment.reason]
    : [sensor.progress ?? 0, sensor.stalled];
  const note = formatSentence(stallReason ? `not counted, because ${stallReason}` : sensor.detail);
  if (fraction === 1) return renderNote(note);
  const count = Math.round(fraction * requiredCount);
  return [
    h("progress", { max: 1, value: fraction, "aria-label": `${formatModality(modality)} enrollment progress` }),
    renderNote(`${count.toLocaleString()} of ${requiredCount.toLocaleString()} ${unit}. ${note}`),
  ];
}

function renderProfileRow({ modality, profile: number, sources, amount, unit }, profileCount) {
  const name = sources.join(", ") || "Any device";
  const hasOtherProfiles = profileCount > 1;
  const deleteProfile = () =>
    hasOtherProfiles ? sendCommand("forget-profile", { modality, number }) : sendCommand("forget", { modality });
  const warning = `Delete the profile for “${name}”${hasOtherProfiles ? "" : ", and this sensor's history"}? This cannot be undone.`;
  return h(
    "li",
    { key: number },
    h("span", { class: "grow" }, name, h("span", { class: "muted" }, `, from ${amount.toLocaleString()} ${unit}`)),
    renderButton("Forget", () => showDialog(warning, "Delete it", deleteProfile)),
  );
}

function renderSensorButtons(modality, isEnrolled, isActivityRunning) {
  const startEnrollment = (shouldAddProfile) => sendCommand("enrol", { modality, adds: shouldAddProfile });
  return h(
    "div",
    { class: "buttons" },
    renderButton(isEnrolled ? "Enroll again" : "Enroll now", () => startEnrollment(false), {
      class: !isEnrolled && "primary",
      disabled: isActivityRunning,
    }),
    isEnrolled &&
      renderButton(`Add a ${PROFILE_NOUNS[modality] ?? "device"}`, () => startEnrollment(true), {
        disabled: isActivityRunning,
      }),
    renderButton("Turn off", () => sendCommand("disable", { modality })),
  );
}

function renderPhonesCard({ phones, invitation }) {
  const renderField = (label, attributes) => h("label", {}, `${label} `, h("input", { required: true, ...attributes }));
  return renderCard(
    { id: "phones" },
    h("h3", {}, "Phones"),
    renderList(
      Object.entries(phones).map(renderPhoneRow),
      "No phone is paired. Pairing opens a port for the phone, with its own password.",
    ),
    h(
      "form",
      { class: "buttons", onsubmit: submitPairingForm },
      renderField("Name", { name: "phone", value: "phone", size: 10 }),
      renderField("Listen on", { name: "address", value: "0.0.0.0", size: 12 }),
      renderField("Port", { name: "port", type: "number", value: 8883, min: 1, max: 65535 }),
      renderField("TLS", { name: "tls", type: "checkbox", checked: true, required: false }),
      h("button", { class: "primary" }, "Pair"),
    ),
    invitation && phones[invitation.username] && renderInvitation(invitation),
  );
}

function renderPhoneRow([name, { address, port, tls }]) {
  const listener = h("span", { class: "muted grow" }, `${address}:${port}, ${tls ? "with" : "without"} TLS`);
  return h(
    "li",
    { key: name },
    h("b", {}, name),
    listener,
    renderButton("Unpair", () => sendCommand("unpair", { phone: name })),
  );
}

function submitPairingForm(event) {
  event.preventDefault();
  const { phone, address, port, tls } = Object.fromEntries(new FormData(event.target));
  sendCommand("pair", { phone, address, port: Number(port), tls: Boolean(tls) }, (invitation) =>
    updateState({ invitation }),
  );
}

// Renders the MQTT settings of a newly paired phone, as a QR code and as text.
function renderInvitation(invitation) {
  const tls = invitation.tls ? "on" : "off: anyone on the network can read the password";
  const values = { ...invitation, host: [invitation.host, ...invitation.other_hosts].join(" or "), tls };
  const renderRow = (field) =>
    values[field] &&
    h("li", {}, h("b", {}, field), h("code", { class: "grow", id: `paired-${field}` }, String(values[field])));
  return h(
    "div",
    { class: "invitation" },
    h("img", { src: invitation.qr, alt: "These settings as a QR code" }),
    h(
      "div",
      { class: "grow stack" },
      h("p", {}, "Enter these MQTT settings in the phone's app. The password is shown only once."),
      renderList(INVITATION_FIELDS.map(renderRow)),
      invitation.advice.map((text) => renderNote(text)),
    ),
  );
}
