// Labels and formatting for trust states, modalities, numbers and times.

export const TRUST_STATES = {
  learning: { symbol: "…", name: "Learning", description: "Work as usual while stillme learns your signature." },
  trusted: { symbol: "✓", name: "Trusted", description: "Recent evidence matches your signature." },
  unknown: { symbol: "?", name: "Unknown", description: "There is no recent evidence for or against you." },
  suspect: { symbol: "!", name: "Suspect" },
  untrusted: { symbol: "✕", name: "Untrusted" },
  paused: { symbol: "‖", name: "Paused", description: "No input is being captured." },
  disconnected: { symbol: "–", name: "Not connected", description: "The last reported state is no longer valid." },
};
export const MODALITY_LABELS = { keystroke: "Typing", mouse: "Mouse", gait: "Gait", voice: "Voice", pen: "Pen" };

export const isAlarmState = (stateName) => stateName === "suspect" || stateName === "untrusted";
export const hasTrustValue = (stateName) => stateName === "trusted" || isAlarmState(stateName);

export const formatState = (stateName) => `${TRUST_STATES[stateName].symbol} ${TRUST_STATES[stateName].name}`;
export const formatModality = (modality) => MODALITY_LABELS[modality] ?? modality;
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
export const formatLlr = (llr) => `${llr < 0 ? "−" : "+"}${Math.abs(llr).toFixed(1)}`;
export const formatSentence = (text) => text && text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Returns Unix time for a live event. For a replayed or simulated event, returns `t`, as `stillme replay` prints it.
export const getEventSeconds = (event) => (event.seconds ??= event.time ? Date.parse(event.time) / 1000 : event.t);

function createTimeFormatter(extraOptions) {
  const formatter = new Intl.DateTimeFormat([], {
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
    ...extraOptions,
  });
  return (unixSeconds) => formatter.format(1000 * unixSeconds);
}

export const formatRecordingTime = (seconds) => `${seconds.toFixed(1)} s`;
export const formatTimeOfDay = createTimeFormatter({ second: "2-digit" });
export const formatDateTime = createTimeFormatter({ day: "numeric", month: "short" });
