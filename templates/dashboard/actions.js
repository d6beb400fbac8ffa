// Gives `data-action` buttons and `data-select` boxes their behaviour. An action first asks the server what it would
// do and shows that in the dialog. The answer holds the request that does just that.
"use strict";

(() => {
  const PREVIEW_DELAY_MS = 250;
  const byId = (id) => document.getElementById(id);
  const [dialog, form, goAhead, settings, bar] = ["dialog", "action", "confirm", "settings", "selection"].map(byId);
  const boxes = () => [...document.querySelectorAll("input[data-select]")];
  let asked = null; // the open dialog's action, what it is about, and the request that has been shown
  let lastTicked = null;
  let swallowsRepeats = false;
  let typing;

  async function post(action, body) {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    return (await live.ask(`${dialog.dataset.api}/${action}`, options)).json();
  }

  function fill(list, tag, messages) {
    list.replaceChildren(...messages.map(() => document.createElement(tag)));
    messages.forEach((message, at) => live.write(list.children[at], message));
  }

  function show({ summary = "", names = [], warnings = [], request = null }, problem = "") {
    live.write(byId("effect"), summary);
    byId("affected").replaceChildren(...names.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
    fill(byId("warnings"), "p", warnings);
    live.write(byId("problem"), problem);
    asked.request = request;
    goAhead.disabled = !request;
  }

  async function preview() {
    const current = (asked = { ...asked });
    const values = Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
    if (current.action === "update" && !Object.keys(values).length) return show({ summary: "Fill in what is to change." });
    show({ summary: "Finding out what this would do…" });
    try {
      const answer = await post(current.action, { ...current.about, ...values, dry_run: true });
      if (asked === current) show(answer);
    } catch (error) {
      if (asked === current) show({}, error.message);
    }
  }

  function open(button) {
    const { action, state, title, now = "{}" } = button.dataset;
    const isOfSelection = bar.contains(button);
    const tasks = isOfSelection ? selected() : JSON.parse(button.dataset.tasks ?? "null");
    const verb = action[0].toUpperCase() + action.slice(1);
    asked = { action, isOfSelection, about: { tasks, state }, answer: action === "cancel" ? "Cancel the run" : verb };
    form.reset();
    settings.hidden = settings.disabled = action !== "update";
    const present = JSON.parse(now);
    for (const input of settings.elements) {
      input.placeholder = present[input.name] ? `now ${present[input.name]}` : input.dataset.hint;
      // A run has only a priority, and single tasks have none.
      const applies = input.name === "priority" ? Object.values(tasks ?? {}).every((chunks) => chunks === null) : tasks;
      input.disabled = input.parentNode.hidden = !applies;
    }
    byId("question").textContent = title ?? `${verb} ${tasks || state ? "these tasks" : "this run"}?`;
    goAhead.textContent = asked.answer;
    goAhead.classList.toggle("danger", action === "cancel" || action === "skip");
    dialog.showModal();
    // Enter, pressed twice or held down, must not confirm what has not been read.
    (action === "update" ? settings.querySelector("input:enabled") : byId("back")).focus();
    preview();
  }

  async function perform() {
    const current = asked;
    if (!current?.request) return;
    const { action, request } = current;
    [current.request, goAhead.disabled, settings.disabled] = [null, true, true];
    // A cancel can take long. The dialog may be closed meanwhile, and opens again if there is something to say.
    dialog.setAttribute("aria-busy", "true");
    goAhead.textContent = "Working…";
    byId("back").focus();
    try {
      const answer = await post(action, request);
      if (action === "redo") return location.assign(`/runs/${answer.run}`);
      if (current.isOfSelection) tick(boxes(), false);
      await live.refresh().catch(() => {});
      // The dialog stays open only if there is more to say than it has said.
      const news = [...answer.warnings, ...(answer.summary ?? "").split("\n").slice(1)];
      const unseen = news.filter((line) => !form.textContent.includes(line.replaceAll("`", "")));
      if (!unseen.length) return dialog.close();
      show({ summary: "Done.", warnings: unseen });
    } catch (error) {
      show(error.answer?.preview ?? {}, error.message);
    } finally {
      [goAhead.textContent, settings.disabled] = [current.answer, settings.hidden];
      dialog.removeAttribute("aria-busy");
    }
    if (!dialog.open) dialog.showModal();
  }

  /** The ticked tasks, as ranges of chunks by node. */
  function selected() {
    const tasks = Object.create(null);
    for (const { dataset } of boxes().filter((box) => box.checked)) {
      tasks[dataset.node] = tasks[dataset.node] ? `${tasks[dataset.node]},${dataset.chunk}` : dataset.chunk;
    }
    return tasks;
  }

  function countSelected() {
    let count = 0;
    for (const ranges of Object.values(selected())) {
      const chunks = new Set();
      for (const [first, last = first] of ranges.split(",").map((span) => span.split("-").map(Number))) {
        for (let chunk = first; chunk <= last; chunk++) chunks.add(chunk);
      }
      count += chunks.size;
    }
    bar.hidden = !count;
    const text = `${count.toLocaleString("en")} selected`;
    if (byId("selected").textContent !== text) byId("selected").textContent = text;
    for (const all of document.querySelectorAll("input[data-select-all]")) {
      const ticks = boxesUnder(all).map((box) => box.checked);
      all.checked = ticks.length > 0 && !ticks.includes(false);
      all.indeterminate = !all.checked && ticks.includes(true);
    }
  }

  const boxesUnder = (all) => [...all.closest("table").querySelectorAll("input[data-select]")];

  function tick(some, checked) {
    for (const box of some) box.checked = checked;
    countSelected();
  }

  function onTick(box, extendsRange) {
    // In the grid, a range with both ends in one column stays in it.
    const line = boxes().filter(({ dataset }) => box.dataset.node !== lastTicked?.dataset.node || dataset.node === box.dataset.node);
    const ends = [line.indexOf(lastTicked), line.indexOf(box)];
    tick(extendsRange && ends[0] >= 0 ? line.slice(Math.min(...ends), Math.max(...ends) + 1) : [], box.checked);
    lastTicked = box;
  }

  addEventListener("click", (event) => {
    const { target } = event;
    // The second half of a double click would land on whatever the first has put under the pointer.
    if (event.detail > 1 && swallowsRepeats) {
      event.preventDefault();
      return event.stopPropagation();
    }
    const button = target.closest("button[data-action]");
    swallowsRepeats = Boolean(button || target.closest("dialog button"));
    if (button) dialog.hasAttribute("aria-busy") ? dialog.showModal() : open(button);
    else if (target.matches("input[data-select]")) onTick(target, event.shiftKey);
    else if (target.matches("input[data-select-all]")) tick(boxesUnder(target), target.checked);
  }, { capture: true });

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    perform();
  });
  settings.addEventListener("input", () => {
    // What is shown no longer fits the fields.
    [asked, goAhead.disabled] = [{ ...asked, request: null }, true];
    clearTimeout(typing);
    typing = setTimeout(preview, PREVIEW_DELAY_MS);
  });
  dialog.addEventListener("close", () => clearTimeout(typing));
  byId("back").addEventListener("click", () => dialog.close());
  byId("unselect").addEventListener("click", () => tick(boxes(), false));
  document.addEventListener("refreshed", countSelected);
  addEventListener("pageshow", countSelected);
})();
