// Keeps a page current by fetching it again and swapping the parts that changed. Focus and scroll positions are kept.
"use strict";

const INTERVAL_MS = 1000;
const notice = document.getElementById("notice");
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.outerHTML]));
const OFFLINE = "The dashboard is not answering. The run does not depend on it.";

// The cookie holds the token by now, so it is removed from the address bar.
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);

function swap(part, fresh) {
  const focused = part.contains(document.activeElement) && document.activeElement.id;
  const views = [...part.querySelectorAll(".scroll[id]")].map((view) => ({
    id: view.id,
    left: view.scrollLeft,
    top: view.scrollTop,
    atEnd: view.scrollTop + view.clientHeight >= view.scrollHeight - 4,
  }));
  part.replaceWith(fresh);
  follow(fresh);
  for (const { id, left, top, atEnd } of views) {
    const view = document.getElementById(id);
    if (view && !(atEnd && view.hasAttribute("data-follow"))) view.scrollTo(left, top);
  }
  if (focused) (document.getElementById(focused) ?? fresh.querySelector("button"))?.focus({ preventScroll: true });
}

function follow(root) {
  for (const view of root.querySelectorAll("[data-follow]")) view.scrollTop = view.scrollHeight;
}

async function refresh() {
  const reply = await fetch(address, { headers: { "X-Refresh": "1" } });
  if (!reply.ok) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  const selection = getSelection();
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const part = document.getElementById(fresh.id);
    const isBeingCopied = part && !selection.isCollapsed && selection.containsNode(part, true);
    if (part && !isBeingCopied && shown.get(fresh.id) !== fresh.outerHTML) {
      shown.set(fresh.id, fresh.outerHTML);
      swap(part, fresh);
    }
  }
}

async function keepCurrent() {
  const began = performance.now();
  try {
    if (!document.hidden) await refresh();
    if (notice.textContent === OFFLINE) notice.textContent = "";
  } catch {
    notice.textContent = OFFLINE;
  }
  // A page that is slow to render is fetched less often.
  setTimeout(keepCurrent, Math.max(INTERVAL_MS, 4 * (performance.now() - began)));
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button[data-post]");
  if (!button || button.disabled || (button.dataset.ask && !confirm(button.dataset.ask))) return;
  button.disabled = true;
  try {
    const answer = await (await fetch(button.dataset.post, { method: "POST" })).json();
    notice.textContent = answer.error ?? "";
    if (answer.run && !location.pathname.includes(answer.run)) location.assign(`/runs/${answer.run}`);
    else await refresh();
  } catch {
    notice.textContent = OFFLINE;
  }
  button.disabled = false;
});

follow(document);
if (shown.size) setTimeout(keepCurrent, document.querySelector("[data-pending]") ? 50 : INTERVAL_MS);
