// The daemon's client: sends commands over HTTP, and updates the state from the WebSocket's messages.

import { startDemo } from "./demo.js";
import { getEventSeconds } from "./format.js";
import { state, updateState } from "./state.js";
import { isChangeEvent } from "./timeline.js";

export const LIVE_SPAN_SECONDS = 900;
const MESSAGE_TIMEOUT_MS = 4000;
const RECONNECT_DELAY_MS = 2000;
const CHART_STEP_SECONDS = 2;
const MAX_HISTORY_AGE_SECONDS = 60;

// Sends a GET request, or a POST request if there is a `body`. On failure, sets `state.error` and resolves to null.
// If the daemon refuses the request, the error banner offers to confirm the owner and then call `retry`.
export async function sendRequest(path, body, retry) {
  let error;
  try {
    const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) });
    const responseBody = await response.json();
    if (response.ok) return responseBody ?? {};
    // Drop the advice to run a command in a terminal, since the page has buttons for that.
    error = { text: responseBody.error.split("; run `")[0], retry: responseBody.refused && retry };
  } catch {
    error = { text: "the daemon did not respond" };
  }
  updateState({ error });
  return null;
}

export async function sendCommand(name, fields = {}, onSuccess = (_result) => {}) {
  updateState({ error: null, dialog: null });
  const result = await sendRequest("action", { name, ...fields }, () => sendCommand(name, fields, onSuccess));
  if (result) onSuccess(result);
  return result;
}

export async function confirmOwner(onConfirmed = () => {}) {
  updateState({ isConfirmingOwner: true });
  const result = await sendCommand("confirm");
  updateState({ isConfirmingOwner: false });
  if (result) onConfirmed();
}

export async function loadHistory(days = state.historyDays) {
  updateState({ historyDays: days });
  const history = state.demo ? { events: state.recentEvents } : await sendRequest(`history?days=${days}`);
  if (history && days === state.historyDays) updateState({ history: { ...history, endSeconds: state.nowSeconds } });
}

// Opens the WebSocket, and reconnects whenever it closes. Starts the demo instead if the server sends scenes.
export function connectToDaemon() {
  const socket = new WebSocket(new URL("events", location.href.replace("http", "ws")));
  const markDisconnected = () => updateState({ isConnected: false, dialog: null, finishedActivity: null, error: null });
  let timeoutId;
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    clearTimeout(timeoutId);
    if (message.facts?.scenes) {
      socket.onclose = null;
      socket.close();
      return startDemo(message.facts);
    }
    timeoutId = setTimeout(markDisconnected, MESSAGE_TIMEOUT_MS);
    const wasDisconnected = !state.isConnected;
    handleMessage(message);
    if (wasDisconnected) loadMissedEvents();
  };
  socket.onclose = () => {
    markDisconnected();
    setTimeout(connectToDaemon, RECONNECT_DELAY_MS);
  };
}

function handleMessage({ now: snapshot, facts, events }) {
  const nowSeconds = CHART_STEP_SECONDS * Math.ceil(Date.now() / 1000 / CHART_STEP_SECONDS);
  const recentEvents = events.length
    ? dropOldEvents([...state.recentEvents, ...events], nowSeconds)
    : state.recentEvents;
  const reconnectChanges = state.isConnected ? {} : { error: null };
  const noticeChanges = computeNoticeChanges(state.status, snapshot.status);
  updateState({
    ...snapshot,
    ...facts,
    ...reconnectChanges,
    ...noticeChanges,
    recentEvents,
    nowSeconds,
    isConnected: true,
  });
  const isHistoryStale = events.some(isChangeEvent) || nowSeconds > state.history?.endSeconds + MAX_HISTORY_AGE_SECONDS;
  if (state.view === "history" && isHistoryStale) {
    if (state.history) state.history.endSeconds = nowSeconds;
    loadHistory();
  }
}

// Returns the state changes that display a new activity result, and clear an error or result that no longer applies.
function computeNoticeChanges(previousStatus, status) {
  const changes = {};
  const { activity } = status;
  const hasAuthorizationChanged =
    previousStatus && (previousStatus.state !== status.state || previousStatus.confirmed !== status.confirmed);
  const hasNewResult =
    previousStatus &&
    activity?.result &&
    (!previousStatus.activity?.result || previousStatus.activity.number !== activity.number);
  const hasLostTrust = previousStatus?.state === "trusted" && status.state !== "trusted";
  if (hasAuthorizationChanged && !state.isConfirmingOwner) changes.error = null;
  if (activity && !activity.result) changes.finishedActivity = null;
  else if (hasNewResult) changes.finishedActivity = activity;
  else if (hasLostTrust && state.finishedActivity?.kind === "challenge") changes.finishedActivity = null;
  return changes;
}

async function loadMissedEvents() {
  // An active alarm may have been raised long before the live chart starts.
  const days = state.status.doubt ? 1 : LIVE_SPAN_SECONDS / 86400;
  const storedEvents = (await sendRequest(`history?days=${days}`))?.events ?? [];
  const lastStoredSeconds = storedEvents.length ? getEventSeconds(storedEvents.at(-1)) : -Infinity;
  const newerEvents = state.recentEvents.filter((event) => getEventSeconds(event) > lastStoredSeconds);
  updateState({ recentEvents: dropOldEvents([...storedEvents, ...newerEvents], state.nowSeconds) });
  if (state.view === "history") loadHistory();
}

// Keeps the events of the last LIVE_SPAN_SECONDS and of an open episode, and one earlier event for the initial state.
function dropOldEvents(events, nowSeconds) {
  const openEpisode = events.at(-1)?.episode;
  const firstIndex = events.findIndex(
    (event) =>
      getEventSeconds(event) > nowSeconds - LIVE_SPAN_SECONDS || (openEpisode && event.episode === openEpisode),
  );
  return events.slice(Math.max(firstIndex - 1, 0));
}
