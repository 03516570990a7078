// The address's fragment names the view and holds its filters, so every state of the page has a link.

import { createStore } from "./html.js";

export const MANAGED = "~managed";

function parse() {
  const url = new URL(location.hash.slice(1).replace(/^[/\\]*/, "/"), location.origin);
  const decode = (part) => new URLSearchParams(`part=${part.replaceAll("+", "%2B")}`).get("part");
  return {
    path: url.pathname,
    parts: url.pathname.split("/").filter(Boolean).map(decode),
    params: Object.fromEntries(url.searchParams),
  };
}

export const route = createStore(parse());
addEventListener("hashchange", () => route.set(parse()));

export function withQuery(path, params = {}) {
  const given = Object.entries(params).filter(([, value]) => value !== "" && value != null);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Returns a link to the current view, with these parameters changed. An empty value removes one. */
export function linkWith(changes) {
  const { path, params } = route.get();
  return `#${withQuery(path, { ...params, ...changes })}`;
}

/** Changes the current view's parameters without adding to the browser's history. */
export function setParams(changes) {
  history.replaceState(null, "", linkWith(changes));
  route.set(parse());
}

export const jobPath = (cluster, id) => `${encodeURIComponent(cluster)}/${encodeURIComponent(id)}`;
export const jobsLink = (params) => `#${withQuery("/jobs", params)}`;
export const jobLink = (cluster, id) => `#/jobs/${jobPath(cluster, id)}`;
export const sweepLink = (cluster, id) => `#/sweeps/${jobPath(cluster, id)}`;
export const sourceName = (cluster) => (cluster === MANAGED ? "Managed jobs" : cluster);
