// The page's state store. Views only read `state`; `updateState` changes it and notifies the listeners.

export const state = {
  view: "now",
  chartWidth: 0, // CSS pixels
  isConnected: null, // null until the first message or connection failure

  // Set by the daemon or by the demo. The first five names are keys of the server's messages.
  status: null,
  enabled: [], // names of the enabled sensors
  modalities: {},
  readiness: null,
  phones: {},
  recentEvents: [],
  nowSeconds: 0, // the current time, on the same clock as the events
  historyDays: 1,
  history: null, // { events, omitted, endSeconds } for the last `historyDays`
  demo: null, // { sceneIndex, eventCount, isPlaying, hasEnded }

  // Set by the user's actions on this page.
  error: null, // { text, retry }
  dialog: null, // { text, details, acceptLabel, onAccept }
  isConfirmingOwner: false,
  finishedActivity: null, // the enrollment or challenge whose result is displayed
  invitation: null, // the MQTT settings of the phone that was just paired
  lockTestStartSeq: null, // seq of the last event before the lock test
  padClearCount: 0,
};

const listeners = [];

export function updateState(changes) {
  Object.assign(state, changes);
  for (const listener of listeners) listener(state);
}

export function addStateListener(listener) {
  listeners.push(listener);
}

// Opens a dialog that calls `onAccept` if the user accepts. `details` are displayed as a list below `text`.
export function showDialog(text, acceptLabel, onAccept, details = []) {
  updateState({ dialog: { text, acceptLabel, onAccept, details }, error: null });
}
