// Every action passes through one dialog that says what will happen, and ends in a message that says what did.

import { useLayoutEffect, useRef } from "preact/hooks";
import { post, refreshAll } from "../api.js";
import { createStore, html } from "../html.js";
import { Message } from "./basics.js";

const TOAST_MS = 10000;
const pending = createStore(null);
const toasts = createStore([]);
let toastCount = 0;

/**
 * A button that asks before it acts. `request` is sent to the server, with the values of any `secrets`.
 * `working` is shown meanwhile, and `linkTo` turns the id of a job that the action queued into a link.
 */
export function ActionButton({ label, name = null, className = "", ...action }) {
  return html`<button class=${className} aria-label=${name} aria-haspopup="dialog" onClick=${() => pending.set(action)}>
    ${label}
  </button>`;
}

const dismiss = (id) => toasts.set(toasts.get().filter((toast) => toast.id !== id));

function showToast(toast) {
  toasts.set([...toasts.get().filter(({ id }) => id !== toast.id), toast]);
}

async function perform(action, secrets) {
  const id = ++toastCount;
  // Earlier results would cover the page, and this action may make them untrue.
  toasts.set(toasts.get().filter(({ tone }) => tone !== "succeeded"));
  showToast({ id, tone: "running", text: `${action.working}…` });
  try {
    const { message, notes, job_ids } = await post("actions", { ...action.request, ...secrets });
    const link = job_ids.length ? action.linkTo(job_ids[0]) : null;
    showToast({ id, tone: "succeeded", text: [message, ...notes].join(" "), link });
    if (!notes.length && !link) setTimeout(() => dismiss(id), TOAST_MS);
  } catch (error) {
    showToast({ id, tone: "failed", text: `${action.working} failed. ${error.message}` });
  }
  refreshAll();
}

export function ActionDialog() {
  const action = pending.use();
  return action && html`<${Confirmation} action=${action} />`;
}

function Confirmation({ action }) {
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const names = action.secrets ?? [];
  function submit(event) {
    event.preventDefault();
    const secrets = names.length ? { secrets: Object.fromEntries(new FormData(event.target)) } : {};
    if (dialog.current.open) perform(action, secrets);
    dialog.current.close();
  }
  // The button that does nothing comes first, so that it has the focus and a stray Enter is harmless.
  return html`
    <dialog ref=${dialog} aria-labelledby="question" aria-describedby="consequence" onClose=${() => pending.set(null)}>
      <form onSubmit=${submit}>
        <h2 id="question">${action.question}</h2>
        <p id="consequence"><${Message} text=${action.consequence} /></p>
        ${names.map(
          (name) =>
            html`<label class="secret"
              >Secret ${name}<input type="password" name=${name} autocomplete="off" required
            /></label>`,
        )}
        ${action.command && html`<p class="muted">This is the same as <code>${action.command}</code></p>`}
        <footer>
          <button type="button" onClick=${() => dialog.current.close()}>Go back</button>
          <button type="submit" class=${action.isHarmless ? "primary" : "danger"}>${action.confirm}</button>
        </footer>
      </form>
    </dialog>
  `;
}

export function Toasts() {
  return html`
    <div class="toasts" role="status" aria-label="Results of actions">
      ${toasts.use().map(
        ({ id, tone, text, link }) => html`
          <div key=${id} class="toast ${tone}">
            <p><${Message} text=${text} /> ${link && html`<a href=${link} onClick=${() => dismiss(id)}>Open it</a>`}</p>
            ${
              tone !== "running" &&
              html`<button class="quiet icon" aria-label="Dismiss" onClick=${() => dismiss(id)}>×</button>`
            }
          </div>
        `,
      )}
    </div>
  `;
}
