// Shows a task's log, whatever its size. The page holds the rows near the view, and fetches others as the reader nears them.
// The view moves by itself only while it follows the end. Otherwise, what the reader sees stays where it is.
"use strict";

(() => {
  const POLL_MS = 1000;
  const MAX_HELD_PX = 30000; // about 1,500 lines
  const MARGIN_PX = 1500; // how much is kept ready above and below the view
  const MAX_CATCH_UP_BYTES = 64 << 10; // further behind than this, following skips to the end
  const PAST_THE_END = 10 ** 14;

  const section = document.getElementById("log");
  const [view, slider, status, result, query, place] = ["view", "slider", "status", "result", "query", "place"].map(part);
  const task = new URLSearchParams(section.dataset.task);
  const rowOf = new WeakMap(); // from an element to the row that the server sent

  let facts = { size: 0, may_grow: false };
  let held = null; // the offsets of the rows in the page: {start, end, next}. `next` is before a row that is unfinished.
  let wantsEnd = false; // the reader went to the end, and has not left it
  let isPressed = false;
  let problem = "";
  let ownScrollTop = 0; // tells the reader's scrolling from ours
  let current = null; // the row that was found or linked to
  let seeksErrors = false;
  let errand = 0; // a search or a jump ends when the reader starts another
  let sliderErrand = null; // while this is the latest, the slider stays where the reader put it
  let queue = Promise.resolve();
  let counting = Promise.resolve(); // one count at a time leaves the server free for rows
  let isFillQueued = false;

  function part(name) {
    return document.getElementById(`log-${name}`);
  }

  // ---- Asking the server

  async function ask(route, parameters = {}) {
    const reply = await live.ask(`${section.dataset.api}/${route}?${task}&${new URLSearchParams(parameters)}`);
    const answer = await reply.json();
    // The page stays with the first attempt that it shows.
    if (answer.attempt) task.set("attempt", answer.attempt);
    return answer;
  }

  /** Runs one change to the rows at a time, and then says how things stand. */
  function inTurn(change) {
    queue = queue.then(change).catch((error) => void (problem = error.message)).then(describe);
    return queue;
  }

  /** Asks for rows or for the size. Only done in turn, so that a smaller size is never just an older answer. */
  async function load(route, parameters) {
    const answer = await ask(route, parameters);
    const wasCutShort = answer.size < facts.size;
    [facts, problem] = [answer, ""];
    if (!wasCutShort) return answer;
    say("The log was overwritten, and is shown afresh.");
    await showEnd();
    return null;
  }

  // ---- Drawing rows

  function drawSpan({ text, colour, background, effects }) {
    if (!effects) return text;
    const span = Object.assign(document.createElement("span"), { textContent: text });
    span.classList.add(...effects);
    for (const [name, value] of Object.entries({ colour, background })) {
      if (!value) continue;
      span.classList.add(name);
      span.style.setProperty(`--${name}`, value);
    }
    return span;
  }

  function drawRow(row) {
    const element = Object.assign(document.createElement("span"), { className: "row" });
    const number = Object.assign(document.createElement("a"), { tabIndex: -1, ariaHidden: "true", draggable: false });
    element.append(number, ...row.spans.map(drawSpan), row.ends_line ? "\n" : "");
    element.classList.toggle("current", row.start === current?.start);
    rowOf.set(element, row);
    return element;
  }

  /** Gives rows their numbers and links. A row that may be only a part of its line is linked to by its offset. */
  function label(elements, firstLine) {
    for (const element of elements) {
      const [row, previous] = [rowOf.get(element), rowOf.get(element.previousSibling)];
      const isNumbered = firstLine && (previous?.ends_line ?? true);
      if (firstLine) row.line = firstLine + row.lines_before;
      element.firstChild.dataset.line = isNumbered ? row.line : "";
      const fragment = isNumbered && (previous || !row.start) ? `#L${row.line}` : `#B${row.start}`;
      element.firstChild.href = `${location.pathname}?${task}${fragment}`;
    }
  }

  /** Numbers new rows. Far into a large log the lines must first be counted, and the rows do not wait for that. */
  function number(elements, { start, line }) {
    label(elements, line);
    if (line) return;
    counting = counting.then(async () => {
      while (!line && elements.some((element) => element.isConnected)) {
        // If the server is away, the status line says so.
        const answer = await ask("line", { offset: start }).catch(() => new Promise((done) => setTimeout(done, POLL_MS)));
        if ((line = answer?.line)) label(elements, line);
      }
    });
  }

  /** Marks the text that is searched for in the rows in view. The elements do not change, so a selection survives. */
  function markMatches() {
    const [wanted, marks] = [seeksErrors ? "" : query.value, []];
    const pattern = new RegExp(wanted.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), wanted === wanted.toLowerCase() ? "gi" : "g");
    const shown = wanted ? rows().filter((row) => isInView(row) || isInView(row.previousSibling)) : [];
    const nodes = shown.flatMap((row) => [...row.childNodes].slice(1).map((node) => node.firstChild ?? node));
    let [index, passed] = [0, 0];
    const placeOf = (character) => {
      while (character >= passed + nodes[index].length) passed += nodes[index++].length;
      return [nodes[index], character - passed];
    };
    for (const match of wanted ? nodes.map((node) => node.data).join("").matchAll(pattern) : []) {
      const range = new Range();
      range.setStart(...placeOf(match.index));
      const [node, last] = placeOf(match.index + match[0].length - 1);
      range.setEnd(node, last + 1);
      marks.push(range);
    }
    CSS.highlights?.set("log-match", new Highlight(...marks));
    return marks;
  }

  // ---- Keeping the right rows in the page

  const rows = () => [...view.children];
  const below = () => view.scrollHeight - view.scrollTop - view.clientHeight;
  const hasEnd = () => held.end >= facts.size;
  const isSelected = (element) => !getSelection().isCollapsed && getSelection().containsNode(element, true);
  const isFollowing = () => wantsEnd && !isPressed && !isSelected(view);
  const topRow = () => rows().find((row) => isInView(row));

  function isInView(row, margin = 0) {
    const top = row?.offsetTop - view.scrollTop;
    return top + row?.offsetHeight > 1 - margin && top < view.clientHeight + margin;
  }

  function scrollTo(top) {
    view.scrollTop = top;
    ownScrollTop = view.scrollTop;
  }

  /** Makes a change to the rows, and keeps those in view where they are, or the end in view while following. */
  function steadily(change) {
    noticeScrolling();
    const anchor = topRow();
    const [top, scrolled] = [anchor?.offsetTop, view.scrollTop];
    change();
    if (isFollowing()) scrollTo(view.scrollHeight);
    else if (anchor?.isConnected && anchor.offsetTop !== top) scrollTo(scrolled + anchor.offsetTop - top);
    else ownScrollTop = view.scrollTop;
    markMatches();
  }

  function append(answer) {
    const stale = rows().filter((element) => rowOf.get(element).start >= answer.start);
    // An unfinished row is drawn again, which would end a selection in it. `statusMessage` says so.
    if (stale.some(isSelected)) return false;
    const elements = answer.rows.map(drawRow);
    steadily(() => {
      for (const element of stale) element.remove();
      view.append(...elements);
    });
    Object.assign(held, { end: answer.end, next: answer.next });
    number(elements, answer);
    return true;
  }

  function prepend(answer) {
    const elements = answer.rows.map(drawRow);
    steadily(() => view.prepend(...elements));
    held.start = answer.start;
    number(elements, answer);
    const joint = elements.at(-1)?.nextSibling;
    if (joint && rowOf.get(joint).line) label([joint], rowOf.get(joint).line - rowOf.get(joint).lines_before);
    return true;
  }

  /** Drops rows that are far from the view, unless they are selected. */
  function trim() {
    if (view.scrollHeight < MAX_HELD_PX) return;
    const [all, isKept] = [rows(), (row) => isInView(row, 3 * MARGIN_PX) || isSelected(row)];
    const [first, last] = [all.findIndex(isKept), all.findLastIndex(isKept)];
    if (first > 0) held.start = rowOf.get(all[first]).start;
    if (last < all.length - 1) held.end = held.next = rowOf.get(all[last + 1]).start;
    steadily(() => [...all.slice(0, first), ...all.slice(last + 1)].forEach((row) => row.remove()));
  }

  /** Fetches one more window of rows if the view is near the edge of those in the page, and then looks again. */
  function fill() {
    if (isFillQueued) return;
    isFillQueued = true;
    inTurn(async () => {
      isFillQueued = false;
      if (!held) return;
      let answer, hasChanged;
      if (isFollowing() && facts.size - held.end > MAX_CATCH_UP_BYTES) {
        hasChanged = await showEnd({ onlyIfFollowing: true });
      } else if (!hasEnd() && (isFollowing() || below() < MARGIN_PX)) {
        hasChanged = (answer = await load("rows", { from: held.next })) && append(answer);
      }
      if (held.start > 0 && view.scrollTop < MARGIN_PX) {
        hasChanged = (answer = await load("rows", { before: held.start })) && prepend(answer);
      }
      trim();
      if (hasChanged) fill();
    });
  }

  /** Replaces all rows with those of these adjoining windows. */
  function replace(...answers) {
    const drawn = answers.map((answer) => answer.rows.map(drawRow));
    view.replaceChildren(...drawn.flat());
    held = { start: answers[0].start, end: answers.at(-1).end, next: answers.at(-1).next };
    answers.forEach((answer, at) => number(drawn[at], answer));
  }

  async function showEnd({ onlyIfFollowing = false } = {}) {
    const answer = await load("rows");
    noticeScrolling();
    if (!answer || (onlyIfFollowing && !isFollowing())) return false;
    replace(answer);
    wantsEnd = true;
    scrollTo(view.scrollHeight);
    markMatches();
    fill();
    return true;
  }

  /** Shows the row that holds an offset, or the next if that one is overwritten. Returns its element. */
  async function showOffset(offset, { isMarked }) {
    wantsEnd = false;
    if (!held || offset < held.start || offset >= held.end) {
      const turn = errand;
      let after = await load("rows", { from: offset });
      while (after && !after.rows.length && after.end < after.size && turn === errand) after = await load("rows", { from: after.next });
      const before = after && (await load("rows", { before: after.start }));
      if (!before) return null;
      replace(before, after);
    }
    const element = rows().find((row) => rowOf.get(row).end > offset) ?? view.lastChild;
    if (isMarked) mark(element);
    scrollTo(offset && element ? element.offsetTop : 0);
    if (element && isMarked) {
      // In a row that wraps, the match may be far below the row's top.
      const match = markMatches().find((range) => element.contains(range.startContainer)) ?? element;
      scrollTo(view.scrollTop + match.getBoundingClientRect().top - view.getBoundingClientRect().top - view.clientHeight / 3);
    }
    fill();
    return element;
  }

  function mark(element) {
    view.querySelector(".current")?.classList.remove("current");
    element?.classList.add("current");
    current = rowOf.get(element) ?? null;
  }

  function noticeScrolling() {
    if (!held || Math.abs(view.scrollTop - ownScrollTop) < 1) return;
    [ownScrollTop, sliderErrand] = [view.scrollTop, null];
    // The end of the rows counts, though a busy log has grown a little since they were fetched.
    wantsEnd = below() < 4 && held.end >= facts.size - (facts.may_grow ? MAX_CATCH_UP_BYTES : 0);
  }

  async function poll() {
    if (!document.hidden) await inTurn(() => (held ? load("size") : null));
    held ? fill() : await openAddress();
    setTimeout(poll, facts.may_grow || problem ? POLL_MS : 3 * POLL_MS);
  }

  // ---- Saying how things stand

  function bytes(count) {
    const power = Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3));
    return power ? `${Number((count / 1000 ** power).toPrecision(3))} ${" kMGT"[power]}B` : `${count} bytes`;
  }

  function say(message) {
    live.write(result, message);
  }

  function statusMessage() {
    if (problem) return `Not following. ${problem}`;
    if (!held) return "Loading…";
    if (!facts.attempt && !facts.size) return facts.may_grow ? "The task has not started yet." : "The task has not run.";
    if (!facts.may_grow && !hasEnd() && held.next < held.end && view.lastChild && isSelected(view.lastChild)) {
      return "The rest is shown when this line is no longer selected.";
    }
    if (!facts.may_grow && held.start > 0 && !view.scrollTop) return "Loading earlier lines…";
    if (!facts.may_grow) return facts.size ? (hasEnd() && below() < 4 ? "End of the log." : "") : "Nothing was printed.";
    if (isFollowing()) return facts.size ? "Following the end." : "Following. Nothing has been printed yet.";
    return isSelected(view) ? "Not following, because text is selected." : "Not following.";
  }

  function describe() {
    // New rows have come in under a selection, so the reader is no longer at the end.
    if (wantsEnd && !isFollowing() && below() >= 4) wantsEnd = false;
    const [top, isLive] = [rowOf.get(topRow()), facts.may_grow && isFollowing() && !problem];
    const share = (held && hasEnd() && below() < 4) || !facts.size ? 1 : (top?.start ?? 0) / facts.size;
    const message = statusMessage();
    // A screen reader would repeat a message that is written again.
    if (status.textContent !== message.replaceAll("`", "")) live.write(status, message);
    status.className = problem ? "failed" : isLive ? "running" : "";
    if (errand !== sliderErrand) slider.value = share * slider.max;
    slider.ariaValueText = `${Math.floor(100 * share)}%`;
    part("size").textContent = facts.size ? `${slider.ariaValueText} of ${bytes(facts.size)}` : "";
    part("end").textContent = facts.may_grow && !isLive ? "Follow" : "End";
    part("download").href = `${section.dataset.api}/download?${task}`;
    section.classList.toggle("blank", Boolean(held) && !facts.size);
    if (!held) return;
    part("attempt").textContent = facts.attempt ? `of attempt ${facts.attempt}` : "";
    part("later").hidden = facts.attempts <= facts.attempt;
    const later = new URLSearchParams({ ...Object.fromEntries(task), attempt: facts.attempts });
    Object.assign(part("later").firstChild, { href: `?${later}`, textContent: `Show attempt ${facts.attempts}, the latest` });
  }

  // ---- What the reader asks for

  /** Runs a search or a jump. `work` is given a function that tells whether the reader still wants it. */
  async function start(work) {
    const turn = ++errand;
    say("");
    try {
      await work(() => turn === errand);
    } catch (error) {
      if (turn === errand) say(error.message);
    }
  }

  function setAddress(fragment) {
    const address = new URL(location);
    // A link to a line names its attempt, so that it means the same after a retry.
    if (fragment && task.has("attempt")) address.searchParams.set("attempt", task.get("attempt"));
    history.replaceState(null, "", Object.assign(address, { hash: fragment }));
  }

  async function jump(offset, isWanted, isMarked = true) {
    await inTurn(async () => {
      const element = isWanted() && (await showOffset(offset, { isMarked }));
      if (element && isWanted()) setAddress(offset || isMarked ? element.firstChild.hash : "");
    });
  }

  function goToEnd() {
    return start(() => {
      if (isSelected(view)) getSelection().removeAllRanges();
      setAddress("");
      return inTurn(() => (mark(null), showEnd()));
    });
  }

  function goToLine(line) {
    return start(async (isWanted) => {
      let answer;
      while ((answer = await ask("line", { line })).offset === null && isWanted()) say("Counting lines…");
      if (!isWanted()) return;
      if (answer.offset < answer.size) return say(""), jump(answer.offset, isWanted);
      await goToEnd();
      say(`The log has no line ${line.toLocaleString("en")}${answer.may_grow ? " yet" : ""}. This is its end.`);
    });
  }

  function goToShare(share) {
    return share >= 1 ? goToEnd() : start((isWanted) => jump(Math.floor(share * facts.size), isWanted, false));
  }

  /** Searches until something is found or the log ends. The server gives up after a moment, and says where to go on. */
  async function scan(wanted, side, offset, isWanted) {
    while (isWanted()) {
      const { found, resume, size } = await ask("search", { ...wanted, [side]: offset });
      if (resume === null) return found;
      if (isWanted()) say(`Searching, at ${Math.floor((100 * resume) / size)}%… Escape stops.`);
      offset = resume;
    }
    return null;
  }

  /** A search goes on from the marked row. If the reader has left that, it starts with the rows in view. */
  function searchStart(isBackward) {
    if (isInView(view.querySelector(".current"))) return isBackward ? current.start : current.start + 1;
    const shown = rows().filter((row) => isInView(row));
    return isBackward ? rowOf.get(shown.at(-1))?.end : rowOf.get(shown[0])?.start;
  }

  function find({ isBackward = false, isFirst = false }) {
    if (!seeksErrors && !query.value) return query.focus();
    const wanted = seeksErrors ? { errors: 1 } : { text: query.value };
    const [side, edge] = isBackward ? ["before", PAST_THE_END] : ["from", 0];
    const offset = isFirst ? 0 : (searchStart(isBackward) ?? edge);
    return start(async (isWanted) => {
      let [found, note] = [await scan(wanted, side, offset, isWanted), ""];
      if (found === null && offset !== edge) {
        found = await scan(wanted, side, edge, isWanted);
        note = `No ${isBackward ? "earlier" : "later"} match, so the search went on from the ${isBackward ? "end" : "start"}.`;
      }
      if (!isWanted()) return;
      if (found === null) return say(seeksErrors ? "No line looks like an error." : "The log does not contain that text.");
      await jump(found, isWanted);
      if (isWanted()) say(isFirst ? "This is the first line that looks like an error. Next finds more." : note);
    });
  }

  function findFirstError() {
    [seeksErrors, query.value] = [true, ""];
    return find({ isFirst: true });
  }

  async function openAddress() {
    const [, kind, digits] = location.hash.match(/^#([LB])(\d{1,15})$/) ?? [];
    if (kind || location.hash === "#error") section.scrollIntoView({ block: "nearest" });
    if (kind === "L" && Number(digits)) await goToLine(Number(digits));
    else if (kind === "B") await start((isWanted) => jump(Number(digits), isWanted));
    else if (location.hash === "#error") await findFirstError();
    await inTurn(() => held || showEnd());
  }

  function onSubmit(name, action) {
    part(name).addEventListener("submit", (event) => (event.preventDefault(), action()));
  }

  onSubmit("search", () => find({}));
  onSubmit("go", () => {
    const [, digits, percent] = place.value.replace(/[,\s]/g, "").match(/^(\d{1,15}(?:\.\d+(?=%))?)(%?)$/) ?? [];
    if (percent) goToShare(digits / 100);
    else if (Number(digits)) goToLine(Number(digits));
    else say("Give a line's number, such as 1200, or a position, such as 50%.");
  });
  query.addEventListener("input", () => ((seeksErrors = false), markMatches()));
  query.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.shiftKey) event.preventDefault(), find({ isBackward: true });
  });
  part("previous").addEventListener("click", () => find({ isBackward: true }));
  part("error").addEventListener("click", findFirstError);
  part("start").addEventListener("click", () => goToShare(0));
  part("end").addEventListener("click", goToEnd);
  slider.addEventListener("input", () => (goToShare(slider.value / slider.max), (sliderErrand = errand)));
  part("expand").addEventListener("click", ({ target }) => {
    target.textContent = section.classList.toggle("expanded") ? "Shrink" : "Expand";
  });
  addEventListener("hashchange", openAddress);
  addEventListener("keydown", ({ key }) => key === "Escape" && start(() => {}));

  view.addEventListener("scroll", () => (noticeScrolling(), markMatches(), describe(), fill()));
  view.addEventListener("keydown", (event) => {
    if (event.key === "Home" || event.key === "End") event.preventDefault(), goToShare(event.key === "End" ? 1 : 0);
    if (event.key === "/") event.preventDefault(), query.select();
  });
  view.addEventListener("click", (event) => {
    if (!event.target.matches(".row > a") || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    wantsEnd = false;
    mark(event.target.parentElement);
    setAddress(event.target.hash);
    say("The page's address now leads to this line.");
  });
  // Rows must not move between the press that starts a selection and the drag that makes it.
  view.addEventListener("pointerdown", ({ button, target }) => (isPressed = button === 0 && target !== view));
  for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => ((isPressed = false), describe()));
  document.addEventListener("selectionchange", describe);
  // The browser would put a newline between the rows of one huge line.
  view.addEventListener("copy", (event) => {
    if (!isSelected(view) || !view.contains(getSelection().getRangeAt(0).commonAncestorContainer)) return;
    event.clipboardData.setData("text/plain", getSelection().getRangeAt(0).toString());
    event.preventDefault();
  });
  new ResizeObserver(() => held && steadily(() => {})).observe(view);

  openAddress().then(() => setTimeout(poll, POLL_MS));
})();
