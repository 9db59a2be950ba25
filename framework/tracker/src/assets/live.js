// @ts-check
// Keeps a page current, and sends operator commands. It builds no markup: the server draws every
// page.
"use strict";

/** @param {string} selector */
function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

// Refreshing

/** The content of `main` as the server last drew it. */
let drawnHtml = find("main").innerHTML;
let isRefreshing = false;

/** A refresh would wipe what the user is typing or has selected. */
function isUserBusy() {
  return Boolean(document.activeElement?.closest("main form") || getSelection()?.toString());
}

async function refresh() {
  if (isRefreshing || document.hidden || isUserBusy()) return;
  isRefreshing = true;
  try {
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = page.querySelector("main");
    if (!main || main.innerHTML === drawnHtml || isUserBusy()) return;
    drawnHtml = main.innerHTML;
    replaceMain(page, main);
  } finally {
    isRefreshing = false;
  }
}

/**
 * Puts the new content in place, and keeps what was open and how far each table was scrolled.
 * @param {Document} page
 * @param {HTMLElement} main
 */
function replaceMain(page, main) {
  for (const details of document.querySelectorAll("details[open]")) {
    page.getElementById(details.id)?.setAttribute("open", "");
  }
  const offsets = [...document.querySelectorAll(".scroll")].map((element) => element.scrollLeft);
  find("main").replaceWith(main);
  for (const [index, element] of document.querySelectorAll(".scroll").entries()) {
    element.scrollLeft = offsets[index] ?? 0;
  }
}

/** @type {EventSource | undefined} */
let changes;

/** A browser allows few connections to one server, so a tab in the background gives its own up. */
function listenForChanges() {
  changes?.close();
  if (document.hidden) return;
  changes = new EventSource(new URL("/changes", location.origin));
  // After a refresh that fails, the next message brings another.
  changes.onmessage = () => refresh().catch(() => {});
  changes.onopen = () => showConnection("live", "");
  changes.onerror = () => showConnection("offline", "off");
}

/**
 * @param {string} text
 * @param {string} className
 */
function showConnection(text, className) {
  const indicator = find("#live");
  indicator.textContent = text;
  indicator.className = className;
}

document.addEventListener("visibilitychange", listenForChanges);
listenForChanges();

// Operator commands

/**
 * What a clicked button asks for.
 * @typedef {object} Command
 * @property {string} action `retry`, `resolve`, `discard` or `abort`.
 * @property {[string, unknown][]} targets Each service, with what the action applies to there.
 * @property {string} seen What the page showed, as JSON. The service refuses if that has changed.
 * @property {boolean} needsOutcome Whether the operator has to say how the step ended.
 */

/** @type {Record<string, string>} */
const EFFECTS = {
  retry: "The work runs again now, with a fresh count of attempts.",
  resolve: "The work counts as done without running. Make sure that it really is.",
  discard:
    "The work is dropped. A step that has not succeeded aborts its saga; " +
    "a compensation is never carried out.",
  abort: "The saga is aborted, and every step that ran is compensated.",
};

const dialog = /** @type {HTMLDialogElement} */ (find("dialog"));
const form = /** @type {HTMLFormElement} */ (find("dialog form"));

/** @param {string} name */
function field(name) {
  return /** @type {HTMLInputElement} */ (form.elements.namedItem(name));
}

/** @param {HTMLElement} button */
function openDialog(button) {
  // The page goes on changing behind the dialog, and the command is for what was there at the
  // click.
  const group = button.parentElement;
  /** @type {Command} */
  const command = {
    action: button.dataset.action ?? "",
    targets: JSON.parse(group?.dataset.targets ?? "[]"),
    seen: group?.dataset.seen ?? "null",
    needsOutcome: "needsOutcome" in button.dataset,
  };

  const count = command.targets.length > 1 ? ` ${command.targets.length}` : "";
  find("dialog h2").textContent = `${button.textContent}${count}`;
  find("#effect").textContent = EFFECTS[command.action];
  find("#answer").hidden = !command.needsOutcome;
  field("by").value ||= localStorage.getItem("by") ?? "";

  dialog.returnValue = "";
  dialog.onclose = () => {
    if (dialog.returnValue !== "send") return;
    send(command).catch((error) => report(error.message, "bad"));
  };
  dialog.showModal();
}

/** @param {Command} command */
async function send(command) {
  localStorage.setItem("by", field("by").value);
  const body = requestBody(command);
  report("Sending…", "good");

  const response = await fetch(new URL("/api/orders", location.origin), {
    method: "POST",
    headers: { "content-type": "application/json" },
    body,
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);

  reportOutcomes(answer);
  await refresh();
}

/**
 * The JSON is put together as text, so that an event's body goes as it was typed. JavaScript would
 * round large amounts in it.
 * @param {Command} command
 */
function requestBody(command) {
  let resolution = '"done"';
  if (command.needsOutcome) {
    const eventBody = field("body").value;
    // This throws unless the text is one JSON value.
    JSON.parse(eventBody);
    resolution = `{"${field("ending").value}":${eventBody}}`;
  }

  const actions = command.targets.map(([service, target]) => {
    let argument = JSON.stringify(target);
    if (command.action === "resolve") argument = `[${argument},${resolution}]`;
    return `[${JSON.stringify(service)},{"${command.action}":${argument}}]`;
  });
  const by = JSON.stringify(field("by").value);
  const why = JSON.stringify(field("why").value);
  return `{"by":${by},"why":${why},"actions":[${actions.join(",")}],"seen":${command.seen}}`;
}

/** @typedef {{done?: string, refused?: string}} Outcome */

/**
 * Shows each different outcome once, with how many commands had it.
 * @param {Outcome[]} outcomes
 */
function reportOutcomes(outcomes) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const outcome of outcomes) {
    const text = describeOutcome(outcome);
    counts.set(text, (counts.get(text) ?? 0) + 1);
  }
  const lines = [...counts].map(([text, count]) => `${count} × ${text}`);
  const isAnyRefused = outcomes.some((outcome) => outcome.refused);
  report(lines.join("; "), isAnyRefused ? "bad" : "good");
}

/** @param {Outcome} outcome */
function describeOutcome(outcome) {
  if (outcome.done !== undefined) return outcome.done;
  if (outcome.refused) return `refused: ${outcome.refused}`;
  return "sent, and the service will carry it out or refuse it when it next runs";
}

/**
 * @param {string} text
 * @param {"good" | "bad"} tone
 */
function report(text, tone) {
  const banner = find("#outcome");
  banner.textContent = text;
  banner.className = `notice ${tone}`;
  banner.hidden = false;
}

document.addEventListener("click", (event) => {
  const button = /** @type {HTMLElement} */ (event.target).closest("[data-action]");
  if (button instanceof HTMLElement) openDialog(button);
});

// The theme

const root = document.documentElement;

/** Until the user chooses a theme, the system's applies. */
function isDark() {
  if (root.dataset.theme) return root.dataset.theme === "dark";
  return matchMedia("(prefers-color-scheme: dark)").matches;
}

root.dataset.theme = localStorage.getItem("theme") ?? "";
find("#theme").onclick = () => {
  root.dataset.theme = isDark() ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
};
