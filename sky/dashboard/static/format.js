// Numbers, times and statuses in words.

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const dollars = (amount) => amount.toLocaleString("en-US", { style: "currency", currency: "USD" });
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [days, hours, minutes] = [whole / 86400, (whole / 3600) % 24, (whole / 60) % 60].map(Math.floor);
  if (days) return `${days}d ${hours}h`;
  if (hours) return `${hours}h ${minutes}m`;
  return minutes ? `${minutes}m ${whole % 60}s` : `${whole}s`;
}

export const since = (epoch) => Date.now() / 1000 - epoch;
export const ago = (epoch) => (since(epoch) < 60 ? "just now" : `${duration(since(epoch)).split(" ")[0]} ago`);
export const dateTime = (epoch) =>
  new Date(epoch * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${(size / 1000 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export const memory = (mib) => (mib < 1024 ? `${Math.round(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`);

/** Returns a metric's value with up to six significant digits. A whole number keeps all of its digits. */
export function number(value) {
  if (Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(6));
  return Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

/** Returns "V100:1" for "1x[V100:1]", and "2× V100:1" for two such nodes. */
export const resources = (text) =>
  text.replace(/^(\d+)x\[(.*)\]$/, (_, nodes, each) => (nodes === "1" ? each : `${nodes}× ${each}`));
export const pointText = (point) =>
  Object.entries(point)
    .map(([name, value]) => `${name}=${value}`)
    .join(" ");

export const STATUS_GROUPS = ["running", "waiting", "succeeded", "failed", "cancelled"];

export function statusGroup(status) {
  if (["RUNNING", "SETTING_UP", "CANCELLING"].includes(status)) return "running";
  if (["PENDING", "STARTING", "RECOVERING"].includes(status)) return "waiting";
  if (["CANCELLED", "PREEMPTED"].includes(status)) return "cancelled";
  return status === "SUCCEEDED" ? "succeeded" : "failed";
}

export const hasEnded = (status) => !["running", "waiting"].includes(statusGroup(status));
