// Keeps a page current. It fetches the page again, and changes only what differs in the `data-live` elements,
// so that clicks, focus, selections and scroll positions survive. Then it fires `refreshed` on the document.
// An element with `data-keep` belongs to a script or to the user, and is never touched.
"use strict";

const live = (() => {
  const INTERVAL_MS = 1000;
  const MAX_PRESS_MS = 3000; // a release is not always reported, for instance over a scroll bar
  const PATIENCE_MS = 15000;
  const SET_IN_THE_BROWSER = ["open", "style"];
  const OFFLINE = "The dashboard is not answering. The run does not depend on it.";
  const EXPIRED = "the token is missing or has changed. Open the address that `submit dashboard` printed.";

  const lastSent = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.outerHTML]));
  let [released, release] = [Promise.resolve(), () => {}];
  let [requested, applied] = [0, 0];

  // The cookie holds the token by now, so it is removed from the address bar.
  const address = new URL(location);
  address.searchParams.delete("token");
  history.replaceState(null, "", address);

  /** Writes a message into an element, with what stands in backticks as code. */
  function write(element, message) {
    const pieces = message.split(/`([^`\n]+)`/);
    const asCode = (text) => Object.assign(document.createElement("code"), { textContent: text });
    element.replaceChildren(...pieces.map((text, at) => (at % 2 ? asCode(text) : text)).filter(Boolean));
  }

  /** Fetches from the dashboard. Throws an Error that tells the user what is wrong, with the server's `answer`. */
  async function ask(url, options) {
    const reply = await fetch(url, options).catch(() => Promise.reject(new Error(OFFLINE)));
    if (reply.ok) return reply;
    const answer = await reply.json().catch(() => ({ error: `The dashboard answered with error ${reply.status}.` }));
    const message = reply.status === 401 ? EXPIRED : answer.error.replace(/([^.])\n  /, "$1. ");
    throw Object.assign(new Error(message), { answer, status: reply.status });
  }

  /** What makes an element the same one in the next version of the page, or null. */
  function identity(node) {
    if (node.nodeType !== Node.ELEMENT_NODE) return null;
    const { action, tasks, node: name, chunk } = node.dataset;
    const own = node.id || node.getAttribute("href") || (action && action + tasks) || (chunk && `${name} ${chunk}`);
    return own ? `${node.nodeName} ${own}` : null;
  }

  /** A row or a group has no identity of its own, and is known by the first thing in it that has one. */
  function likeness(node) {
    const inner = node.querySelector?.("[id], [href], [data-action], [data-select]");
    return identity(node) ?? `${node.nodeName} around ${inner ? identity(inner) : ""}`;
  }

  /** Maps each fresh child to the present child that will become it. */
  function pair(present, fresh) {
    const [pairs, unused] = [new Map(), new Set(present)];
    for (const keyOf of [likeness, (node) => identity(node) ?? node.nodeName]) {
      const waiting = new Map();
      for (const node of [...unused].reverse()) {
        const key = keyOf(node);
        waiting.has(key) ? waiting.get(key).push(node) : waiting.set(key, [node]);
      }
      for (const node of fresh.filter((one) => !pairs.has(one))) {
        const match = waiting.get(keyOf(node))?.pop();
        if (unused.delete(match)) pairs.set(node, match);
      }
    }
    return [pairs, unused];
  }

  const isKept = (node) => node.hasAttribute?.("data-keep");

  function patch(node, fresh) {
    if (isKept(node) || node.isEqualNode(fresh)) return;
    if (node.nodeType !== Node.ELEMENT_NODE) return void (node.data = fresh.data);
    for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (SET_IN_THE_BROWSER.includes(name) || node.getAttribute(name) === value) continue;
      value === null ? node.removeAttribute(name) : node.setAttribute(name, value);
    }
    const children = [...fresh.childNodes];
    const [pairs, unused] = pair([...node.childNodes], children);
    for (const gone of unused) if (!isKept(gone)) gone.remove();
    // Moving an element takes its focus away, so text and other elements are moved around the one that has it.
    let previous = null;
    for (const child of children) {
      const target = pairs.get(child) ?? child;
      let next = previous ? previous.nextSibling : node.firstChild;
      while (next && unused.has(next)) next = next.nextSibling;
      const staysPut = target.parentNode === node && (isKept(target) || target.matches?.(":focus-within"));
      if (target !== next && !staysPut) node.insertBefore(target, next);
      if (target !== child) patch(target, child);
      previous = target;
    }
  }

  async function refresh() {
    const turn = ++requested;
    const reply = await ask(location.href, { headers: { "X-Refresh": "1" } });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    // If something moved between the press and the release, the click would be lost.
    for (let press; press !== released; ) await (press = released);
    if (turn < applied) return;
    applied = turn;
    document.title = page.title;
    for (const fresh of page.querySelectorAll("[data-live]")) {
      const [part, html] = [document.getElementById(fresh.id), fresh.outerHTML];
      if (part && lastSent.get(fresh.id) !== html) patch(part, fresh);
      lastSent.set(fresh.id, html);
    }
    document.dispatchEvent(new Event("refreshed"));
  }

  async function keepCurrent() {
    const [began, notice] = [performance.now(), document.getElementById("notice")];
    const say = (message) => notice.textContent === message.replaceAll("`", "") || write(notice, message);
    const overdue = setTimeout(say, PATIENCE_MS, OFFLINE);
    try {
      if (!document.hidden) await refresh();
      say("");
    } catch (error) {
      say(error.status ? `This page is out of date: ${error.message}` : OFFLINE);
    }
    clearTimeout(overdue);
    // A page that is slow to render is fetched less often.
    setTimeout(keepCurrent, Math.min(PATIENCE_MS, Math.max(INTERVAL_MS, 4 * (performance.now() - began))));
  }

  function onPress() {
    released = new Promise((resolve) => (release = resolve));
    setTimeout(release, MAX_PRESS_MS);
  }

  addEventListener("pointerdown", onPress, { capture: true });
  // The click follows the release, so this waits a little longer.
  for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => setTimeout(release, 50), { capture: true });

  if (lastSent.size) setTimeout(keepCurrent, document.querySelector("[data-pending]") ? 50 : INTERVAL_MS);
  return { ask, refresh, write };
})();
