// Light and dark. The page follows the system until the user chooses the other.

import { createStore } from "./html.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (system.matches ? "dark" : "light");
export const theme = createStore(null);

function apply() {
  const chosen = localStorage.getItem("sky-theme");
  document.documentElement.style.colorScheme = chosen ?? "";
  theme.set(chosen ?? systemTheme());
}

export function toggleTheme() {
  const next = theme.get() === "dark" ? "light" : "dark";
  if (next === systemTheme()) localStorage.removeItem("sky-theme");
  else localStorage.setItem("sky-theme", next);
  apply();
}

/** Returns a colour of the current theme in a form that a canvas takes. */
export function themeColor(name) {
  const probe = document.body.appendChild(document.createElement("span"));
  probe.style.color = `var(--${name})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

system.addEventListener("change", apply);
apply();
