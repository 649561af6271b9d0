"use strict";

const PAGE = JSON.parse(document.getElementById("page-data").textContent);

const byId = (id) => document.getElementById(id);
const formatted = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${formatted(count)} ${noun}${count === 1 ? "" : "s"}`;

/** `el("p.soft", {title}, "text", child)`. Strings become text nodes: no script here ever writes markup. */
function el(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

/** Reads from the server, or with `body` writes to it. After an error that is `unanswered`, a write may yet count. */
async function request(address, body, seconds = 5) {
  const write = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response, text;
  try {
    response = await fetch(address, { ...(body && write), priority: "high", signal: AbortSignal.timeout(seconds * 1000) });
    text = await response.text();
  } catch (error) {
    const message =
      error.name === "TimeoutError"
        ? `The mircaps command does not answer, after ${seconds} seconds. Look at its terminal, and try again.`
        : "The mircaps command has ended. Start it again, and open the address that it prints.";
    throw Object.assign(new Error(message), { unanswered: true });
  }
  if (!response.ok) throw Object.assign(new Error(text), { status: response.status });
  return JSON.parse(text);
}

function showProblem(message) {
  Object.assign(byId("problem"), { textContent: message, hidden: !message });
}

/** Whether a key press belongs to a text field or to the browser. */
function isNotOurs(event) {
  return event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox]), select, textarea");
}
