// Requests to the dashboard's server, and the hook that keeps a view's data current.

import { useEffect, useState } from "preact/hooks";
import { createStore } from "./html.js";
import { withQuery } from "./router.js";

const token = new URLSearchParams(location.search).get("token") ?? "";
const RETRY_MS = 3000;

/** This is "live", "stopped" if the server does not answer, or "expired" if it wants another token. */
export const connection = createStore("live");
const revision = createStore(0);

/** Has every view fetch its data now, because an action has changed something. */
export const refreshAll = () => revision.set(revision.get() + 1);

/** Returns an address that the browser can open by itself, as for a download. */
export const directLink = (path, params) => withQuery(`api/${path}`, { ...params, token });

export async function request(path, options = {}) {
  let response;
  try {
    // Without a referrer, some browsers would send a POST with no origin either.
    const headers = { Authorization: `Bearer ${token}` };
    response = await fetch(`api/${path}`, { headers, referrerPolicy: "origin", ...options });
  } catch (error) {
    if (error.name === "AbortError") throw error;
    if (error.name === "TimeoutError") throw new Error("The cluster does not answer. The dashboard keeps trying.");
    connection.set("stopped");
    throw new Error("The dashboard's server does not answer.");
  }
  connection.set(response.status === 401 ? "expired" : "live");
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type") === "application/json";
  const message = isJson ? (await response.json()).error : await response.text();
  throw Object.assign(new Error(message), { status: response.status });
}

export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) });

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function whenVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Fetches `path` again and again while the tab is visible. `every` takes the data, and returns the milliseconds until
 * the next request, or null to stop. The last data stays through an error, and while a new path loads.
 * With `patience`, a request fails after that many milliseconds.
 */
export function usePolling(path, every, { dependencies = [], patience = null } = {}) {
  const [state, setState] = useState({ data: null, error: null });
  const refreshes = revision.use();
  useEffect(() => {
    if (path === null) return;
    const controller = new AbortController();
    const { signal } = controller;
    (async () => {
      while (!signal.aborted) {
        let wait = RETRY_MS;
        try {
          const limits = patience ? [signal, AbortSignal.timeout(patience)] : [signal];
          const data = await request(path, { signal: AbortSignal.any(limits) });
          if (!signal.aborted) setState({ data, error: null });
          wait = every(data);
        } catch (error) {
          if (!signal.aborted) setState((old) => ({ ...old, error }));
        }
        if (wait === null) return;
        await pause(wait);
        await whenVisible();
      }
    })();
    return () => controller.abort();
  }, [path, refreshes, ...dependencies]);
  return state;
}
