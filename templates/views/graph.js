// The graph's viewer, in the dashboard and in the report: pan, zoom, search, lineage and folding.
// Nodes and includes are known by number, as `box_numbers` in graph.py gives them. Panning is the browser's scrolling.
"use strict";

(async () => {
  const [MAX_ZOOM, READABLE_ZOOM, MIN_ZOOM_AT_FIRST, MIN_ZOOM_WITH_TEXT, ZOOM_STEP] = [2.5, 0.9, 0.75, 0.5, 1.3];
  const [DRAG_PX, MAP_PX, MIN_MAP_PX, MIN_HEIGHT_PX] = [4, 150, 36, 110];

  const part = (name) => document.getElementById(`graph-${name}`);
  const section = document.getElementById("graph");
  const [viewport, map, search] = ["view", "map", "search"].map(part);
  const link = section.dataset.link; // A report has none.
  const numberOf = (element) => Number(element.closest("[data-box]").dataset.box);
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const say = (message) => (link ? live.write(part("problem"), message) : (part("problem").textContent = message));

  function shape(attributes) {
    const rect = document.createElementNS(map.namespaceURI, "rect");
    for (const [name, value] of Object.entries(attributes)) rect.setAttribute(name, value);
    return rect;
  }

  /** Fetches JSON. If that fails, it says why and tries again after the page's next good refresh. */
  async function ask(path) {
    for (;;) {
      try {
        return await (await live.ask(`${link}/graph/${path}`)).json();
      } catch (error) {
        say(error.message);
        await new Promise((done) => document.addEventListener("refreshed", done, { once: true }));
      }
    }
  }

  // The whole graph, whatever is drawn of it.

  const { names, around, edges, folded } = link ? await ask("structure") : JSON.parse(section.dataset.structure);
  const nodes = [...around.keys()];
  const includes = [...names.keys()].slice(nodes.length);
  const [needs, dependents] = [nodes.map(() => []), nodes.map(() => [])];
  for (const [source, target] of edges) {
    needs[target].push(source);
    dependents[source].push(target);
  }

  function lineage(number) {
    const own = nodes.filter((node) => node === number || around[node].includes(number));
    const [ancestors, descendants] = [needs, dependents].map((next) => {
      const reached = new Set(own);
      for (const node of reached) for (const other of next[node]) reached.add(other);
      return [...reached].slice(own.length);
    });
    return { own, ancestors, descendants };
  }

  // What the user has chosen. It is kept for the tab, so that it is still there after a visit to a node's page.

  const view = { folded, traced: null, only: false, search: "", zoom: null, left: 0, top: 0 };
  try {
    if (link) Object.assign(view, JSON.parse(sessionStorage.getItem(`graph ${link}`)));
  } catch {} // Storage can be switched off.
  addEventListener("pagehide", () => {
    const scrolled = { left: viewport.scrollLeft, top: viewport.scrollTop };
    try {
      if (link && svg) sessionStorage.setItem(`graph ${link}`, JSON.stringify({ ...view, ...scrolled }));
    } catch {}
  });

  // The drawing on show.

  let svg = null;
  let size = null;
  let boxes = new Map(); // by number: its place, and its elements
  let curves = [];
  let labels = [];
  let matches = [];
  let currentMatch = null;
  let latestRequest = 0;
  const visible = shape({ class: "visible" });
  const templates = [...section.querySelectorAll("template")].map((template) => template.content);
  const embedded = [viewport, ...templates].map((holder) => holder.querySelector("svg")).filter(Boolean);

  /** The box that stands for a node: its own, or that of a folded include. */
  const boxOf = (node) => [...around[node], node].find((number) => boxes.has(number));
  const frameOf = (number, drawing = svg) => drawing?.querySelector(`.frame[data-box="${number}"]`);

  function placeOf(element) {
    const { e: x, f: y } = element.transform.baseVal[0].matrix;
    const { width, height } = element.querySelector("rect");
    return { x, y, width: width.baseVal.value, height: height.baseVal.value };
  }

  function install(drawing) {
    viewport.replaceChildren((svg = drawing));
    size = svg.viewBox.baseVal;
    boxes = new Map();
    for (const element of svg.querySelectorAll(".node")) {
      const place = placeOf(element);
      boxes.set(numberOf(element), { ...place, element, face: element.querySelector(".face"), dot: shape(place) });
    }
    curves = [...svg.querySelectorAll(".edge")].map((path) => ({ path, from: +path.dataset.from, to: +path.dataset.to }));
    map.replaceChildren(...[...boxes.values()].map((box) => box.dot), visible);
    map.setAttribute("viewBox", svg.getAttribute("viewBox"));
    const height = clamp(size.height + 20, MIN_HEIGHT_PX, Math.max(MIN_HEIGHT_PX, 0.7 * innerHeight));
    viewport.style.height = `${Math.max(height, viewport.style.height ? parseFloat(viewport.style.height) : 0)}px`;
    label();
  }

  /** Writes each box's state and progress. Nothing moves. */
  function label() {
    labels = JSON.parse(part("labels").dataset.labels);
    for (const [number, box] of boxes) {
      const [[state, caption, details, shares], written] = [labels[number], JSON.stringify(labels[number])];
      if (box.written === written) continue;
      box.written = written;
      box.face.setAttribute("class", `face ${state}`);
      box.face.querySelector("title").textContent = `${names[number]}: ${details}`;
      box.face.querySelector(".state").textContent = caption;
      const bars = shares.map(([name, x, w]) => shape({ class: `fill ${name}`, x: `${x}%`, width: `${w}%`, height: "100%" }));
      box.face.querySelector(".shares").replaceChildren(...bars);
    }
    mark();
  }

  /** Marks the traced lineage and what the search finds. */
  function mark() {
    const wanted = view.search.trim().toLowerCase();
    matches = nodes.filter((node) => wanted && (names[node].toLowerCase().includes(wanted) || labels[node][0] === wanted));
    const at = matches.indexOf(currentMatch);
    const summary = at >= 0 ? `${at + 1} of ${matches.length}` : `${matches.length || "None"} found`;
    setText(part("found"), wanted ? summary : "");

    const family = view.traced === null ? null : lineage(view.traced);
    const boxesOf = (...lists) => new Set(lists.flat().map(boxOf));
    const [before, after] = [family?.ancestors, family?.descendants].map((some) => boxesOf(some ?? [], family?.own ?? []));
    const [found, current] = [boxesOf(matches), at >= 0 && boxOf(currentMatch)];
    for (const [number, { element, dot }] of boxes) {
      const marks = {
        unrelated: Boolean(family) && !before.has(number) && !after.has(number),
        traced: number === view.traced,
        found: found.has(number),
        current: number === current,
      };
      for (const [name, is] of Object.entries(marks)) element.classList.toggle(name, is);
      const look = [labels[number][0], ...Object.keys(marks).filter((name) => marks[name])].join(" ");
      if (dot.getAttribute("class") !== look) dot.setAttribute("class", look);
    }
    for (const { path, from, to } of curves) {
      const isRelated = [before, after].some((side) => side.has(from) && side.has(to));
      if (isRelated && !path.classList.contains("related")) raise(path);
      path.classList.toggle("related", isRelated);
      path.classList.toggle("unrelated", Boolean(family) && !isRelated);
    }

    part("lineage").hidden = !family;
    if (link) part("only").checked = view.only;
    if (!family) return;
    const count = (some, noun) => `${some.length.toLocaleString("en")} ${noun}${some.length === 1 ? "" : "s"}`;
    const counts = `${count(family.ancestors, "ancestor")} and ${count(family.descendants, "descendant")}`;
    setText(part("lineage").firstElementChild, `${names[view.traced]} has ${counts}.`);
  }

  // Writing the same text again would drop a selection, and a screen reader would read it again.
  const setText = (element, text) => element.textContent === text || (element.textContent = text);
  // Edges share stretches, so a marked one must lie on top.
  const raise = (path) => path.parentNode.append(path);

  // Zooming and panning.

  const fittingZoom = () => Math.min(1, (viewport.offsetWidth - 4) / size.width, (viewport.offsetHeight - 4) / size.height);

  function middle() {
    const { left, top } = viewport.getBoundingClientRect();
    return { x: left + viewport.clientWidth / 2, y: top + viewport.clientHeight / 2 };
  }

  function toDrawing({ x, y }) {
    const { left, top } = svg.getBoundingClientRect();
    return { x: (x - left) / view.zoom, y: (y - top) / view.zoom };
  }

  function toScreen({ x, y }) {
    const { left, top } = svg.getBoundingClientRect();
    return { x: left + x * view.zoom, y: top + y * view.zoom };
  }

  /** Scrolls a point of the drawing to a point of the screen. */
  function moveTo(point, target = middle()) {
    const now = toScreen(point);
    viewport.scrollBy(now.x - target.x, now.y - target.y);
  }

  const centreOf = ({ x, y, width, height }) => ({ x: x + width / 2, y: y + height / 2 });

  function setZoom(zoom) {
    view.zoom = clamp(zoom, Math.min(fittingZoom(), MIN_ZOOM_WITH_TEXT), MAX_ZOOM);
    svg.setAttribute("width", size.width * view.zoom);
    svg.setAttribute("height", size.height * view.zoom);
    svg.classList.toggle("far", view.zoom < MIN_ZOOM_WITH_TEXT);
    updateMap();
  }

  function zoomBy(factor, target = middle()) {
    if (!svg) return;
    const point = toDrawing(target);
    setZoom(view.zoom * factor);
    moveTo(point, target);
  }

  const fit = () => svg && setZoom(fittingZoom());

  /** Shows the whole drawing if its names can then be read, and otherwise the part that matters most. */
  function startView(number) {
    setZoom(fittingZoom() < MIN_ZOOM_AT_FIRST ? READABLE_ZOOM : fittingZoom());
    const inOrder = [...boxes].sort(([, a], [, b]) => a.x - b.x || a.y - b.y);
    const first = (state) => inOrder.find(([other]) => labels[other][0] === state)?.[1];
    moveTo(centreOf(boxes.get(number) ?? first("failed") ?? first("running") ?? inOrder[0][1]));
  }

  function updateMap() {
    if (!svg) return;
    const [width, height] = [viewport.clientWidth / view.zoom, viewport.clientHeight / view.zoom];
    map.classList.toggle("needed", size.width > 1.5 * width || size.height > 1.5 * height);
    const longest = Math.min(MAP_PX, viewport.clientWidth / 4);
    const side = (length) => Math.max(MIN_MAP_PX, (longest * length) / Math.max(size.width, size.height));
    const [x, y] = [viewport.scrollLeft / view.zoom, viewport.scrollTop / view.zoom];
    const seen = { x, y, width: Math.min(width, size.width), height: Math.min(height, size.height) };
    for (const [name, value] of Object.entries(seen)) visible.setAttribute(name, value);
    map.setAttribute("width", side(size.width));
    map.setAttribute("height", side(size.height));
  }

  // Changing what is drawn.

  async function fetchDrawing() {
    const folds = new Set(view.folded);
    const flags = includes.map((include) => (folds.has(include) ? 1 : 0)).join("");
    const answer = await ask(`drawing?folded=${flags}${view.only ? `&only=${view.traced}` : ""}`);
    return answer.problem ?? new DOMParser().parseFromString(answer.svg, "text/html").querySelector("svg");
  }

  /** Of a report's drawings, picks the one that folds most nearly as wanted. The includes in `changed` come first. */
  function nearestDrawing(changed) {
    const folds = new Set(view.folded);
    const distance = (drawing) => {
      const open = new Set([...drawing.querySelectorAll(".frame")].map(numberOf));
      const wrong = includes.filter((include) => open.has(include) === folds.has(include));
      return wrong.length + includes.length * changed.filter((include) => wrong.includes(include)).length;
    };
    const distances = embedded.map(distance);
    return embedded[distances.indexOf(Math.min(...distances))] ?? part("problem").textContent;
  }

  let shown = { folded, only: false }; // what the drawing on show was made for

  /** Draws the graph as `view` now says, and returns whether it did. Otherwise the last drawing stays. */
  async function redraw(changed = []) {
    const request = ++latestRequest;
    section.ariaBusy = "true";
    const drawing = link ? await fetchDrawing() : nearestDrawing(changed);
    if (request !== latestRequest) return false;
    section.ariaBusy = null;
    if (typeof drawing === "string") {
      Object.assign(view, shown);
      say(link && !svg ? `${drawing} To try one node's ancestors and descendants, find it and press Enter.` : drawing);
      label();
      return false;
    }
    const hadFocus = viewport.contains(document.activeElement);
    install(drawing);
    if (hadFocus) viewport.focus({ preventScroll: true });
    const open = new Set([...svg.querySelectorAll(".frame")].map(numberOf));
    const folds = new Set(view.folded);
    const stuck = changed.find((include) => (folds.has(include) ? open.has(include) : boxes.has(include)));
    const why = open.has(stuck) ? "cannot fold, because a path leaves it and comes back" : "is too large to unfold here";
    say(stuck === undefined ? "" : `${names[stuck]} ${why}.`);
    view.folded = includes.filter((include) => boxes.has(include) || (folds.has(include) && !open.has(include)));
    shown = { folded: view.folded, only: view.only, ...(view.only && { traced: view.traced }) };
    setZoom(view.zoom ?? 1);
    return true;
  }

  function setFolded(changed, isFolded) {
    const others = view.folded.filter((include) => !changed.includes(include));
    view.folded = isFolded ? [...others, ...changed] : others;
    return redraw(changed);
  }

  /** Folds or unfolds one include, and keeps its corner where it is on the screen. */
  async function toggleFold(include) {
    const place = () => boxes.get(include) ?? placeOf(frameOf(include));
    const [target, byKeyboard] = [toScreen(place()), Boolean(svg.querySelector(":focus-visible"))];
    if (!(await setFolded([include], !boxes.has(include)))) return;
    if (!boxes.has(include) && !frameOf(include)) return startView();
    moveTo(place(), target);
    if (byKeyboard) focusBox(nodes.filter((node) => around[node].includes(include)).map(boxOf).find((n) => boxes.has(n)));
  }

  async function trace(number, only = view.only && number !== null) {
    const mustRedraw = only || view.only;
    const previous = view.traced;
    Object.assign(view, { traced: number, only });
    mark();
    if (mustRedraw && (await redraw())) startView(number ?? previous);
  }

  function reveal(number) {
    setZoom(Math.max(view.zoom, READABLE_ZOOM));
    moveTo(centreOf(boxes.get(number)));
  }

  /** Goes to the next or the previous match, and draws it first if it is folded away or hidden. */
  async function stepThroughMatches(step) {
    if (!matches.length) return;
    const at = matches.indexOf(currentMatch);
    const node = (currentMatch = matches.at(at < 0 ? Math.min(step, 0) : (at + step) % matches.length));
    if (!boxes.has(node)) {
      // Where the whole graph is too large or is not wanted, the node's lineage is drawn.
      if (link && (!svg || (view.only && boxOf(node) === undefined))) Object.assign(view, { traced: node, only: true });
      await setFolded(around[node], false);
    }
    mark();
    if (boxOf(node) !== undefined) reveal(boxOf(node));
  }

  // The mouse, fingers and keys.

  const pointOf = (event) => ({ x: event.clientX, y: event.clientY });
  let drag = null;
  let wasDragged = false;

  viewport.addEventListener("pointerdown", (event) => {
    wasDragged = false;
    // The viewport itself is also the target over its scroll bars and its resizing corner.
    const isOnEdge = event.target === viewport && (event.offsetX > viewport.clientWidth - 16 || event.offsetY > viewport.clientHeight);
    if (svg && event.pointerType === "mouse" && event.button === 0 && !isOnEdge) {
      drag = { start: pointOf(event), point: toDrawing(pointOf(event)) };
    }
  });
  addEventListener("pointermove", (event) => {
    if (!drag || !event.buttons) return void (drag = null);
    wasDragged ||= Math.hypot(event.clientX - drag.start.x, event.clientY - drag.start.y) > DRAG_PX;
    if (wasDragged) moveTo(drag.point, pointOf(event));
  });
  addEventListener("pointerup", () => (drag = null));
  viewport.addEventListener("dragstart", (event) => event.preventDefault());

  viewport.addEventListener("click", (event) => {
    const target = event.target.closest(".trace, .fold, .face");
    if (wasDragged && event.detail) return event.preventDefault();
    if (target && !target.matches("a")) activate(numberOf(target), target.matches(".trace"));
  });

  function activate(number, wantsLineage) {
    if (wantsLineage || number < nodes.length) trace(number === view.traced ? null : number);
    else toggleFold(number);
  }

  viewport.addEventListener("pointerover", ({ target }) => {
    const number = target.closest(".node") && numberOf(target);
    for (const { path, from, to } of curves) {
      if (path.classList.toggle("touched", from === number || to === number)) raise(path);
    }
  });
  viewport.addEventListener("pointerleave", () => curves.forEach(({ path }) => path.classList.remove("touched")));

  // A pinch on a touchpad arrives as Ctrl+wheel too.
  function onWheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomBy(ZOOM_STEP ** -clamp(event.deltaY / (event.deltaMode ? 1 : 25), -1, 1), pointOf(event));
  }
  viewport.addEventListener("wheel", onWheel, { passive: false });

  let pinch = null;
  function onTouch(event) {
    if (!svg || event.touches.length !== 2) return void (pinch = null);
    if (event.cancelable) event.preventDefault();
    const [a, b] = [...event.touches].map(pointOf);
    const [between, distance] = [{ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 }, Math.hypot(a.x - b.x, a.y - b.y) || 1];
    pinch ??= { point: toDrawing(between), zoomPerPixel: view.zoom / distance };
    setZoom(pinch.zoomPerPixel * distance);
    moveTo(pinch.point, between);
  }
  for (const type of ["touchstart", "touchmove", "touchend", "touchcancel"]) {
    viewport.addEventListener(type, onTouch, { passive: false });
  }

  function onMap(event) {
    if (!event.buttons) return;
    if (event.type === "pointerdown") map.setPointerCapture(event.pointerId);
    moveTo(new DOMPoint(event.clientX, event.clientY).matrixTransform(map.getScreenCTM().inverse()));
  }
  for (const type of ["pointerdown", "pointermove"]) map.addEventListener(type, onMap);

  function nearest(numbers, point) {
    const distance = (number) => Math.hypot(centreOf(boxes.get(number)).x - point.x, centreOf(boxes.get(number)).y - point.y);
    return numbers.sort((a, b) => distance(a) - distance(b))[0];
  }

  function focusBox(number) {
    const face = boxes.get(number)?.face;
    face?.focus({ preventScroll: true });
    face?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** Left and right follow an edge where there is one. Up and down stay in the column. */
  function neighbour(number, key) {
    const here = boxes.get(number);
    const where = (test) => [...boxes.keys()].filter((other) => test(boxes.get(other)));
    const linked = (near, far) => curves.filter((curve) => curve[near] === number).map((curve) => curve[far]);
    const choices = {
      ArrowLeft: [linked("to", "from"), where((box) => box.x < here.x)],
      ArrowRight: [linked("from", "to"), where((box) => box.x > here.x)],
      ArrowUp: [where((box) => box.x === here.x && box.y < here.y)],
      ArrowDown: [where((box) => box.x === here.x && box.y > here.y)],
    };
    return nearest(choices[key].find((some) => some.length) ?? [], centreOf(here));
  }

  viewport.addEventListener("keydown", (event) => {
    if (!svg || event.ctrlKey || event.metaKey || event.altKey) return;
    const { key, target } = event;
    const number = target.matches(".face") ? numberOf(target) : null;
    if (key === "+" || key === "=") zoomBy(ZOOM_STEP);
    else if (key === "-") zoomBy(1 / ZOOM_STEP);
    else if (key === "0") fit();
    else if (key === "/") search.focus();
    else if (key === "Escape" && view.traced !== null) trace(null);
    else if (number === null && key === "Enter") focusBox(nearest([...boxes.keys()], toDrawing(middle())));
    else if (number === null) return; // The arrow keys scroll.
    else if (key === "Escape") viewport.focus();
    else if (key.startsWith("Arrow")) focusBox(neighbour(number, key));
    else if (key === " " || (key === "Enter" && !target.matches("a"))) activate(number, key === " ");
    else if (key.toLowerCase() === "f") foldAround(number);
    else return;
    event.preventDefault();
  });

  function foldAround(number) {
    const path = around[number] ?? around.find((some) => some.includes(number));
    const include = path.findLast((other) => frameOf(other));
    if (include !== undefined) toggleFold(include);
  }

  search.addEventListener("input", () => {
    [view.search, currentMatch] = [search.value, null];
    mark();
    const first = matches.map(boxOf).find((number) => number !== undefined);
    if (first !== undefined) moveTo(centreOf(boxes.get(first)));
  });
  search.addEventListener("keydown", (event) => {
    if (event.key === "Enter") stepThroughMatches(event.shiftKey ? -1 : 1);
  });

  const buttons = {
    in: () => zoomBy(ZOOM_STEP),
    out: () => zoomBy(1 / ZOOM_STEP),
    fit,
    full: () => (document.fullscreenElement ? document.exitFullscreen() : section.requestFullscreen()),
    fold: async () => (await setFolded(includes, true)) && startView(),
    unfold: async () => (await setFolded(includes, false)) && startView(),
    only: () => trace(view.traced, part("only").checked),
    clear: () => (viewport.focus({ preventScroll: true }), trace(null)),
  };
  for (const [name, act] of Object.entries(buttons)) part(name)?.addEventListener("click", act);
  part("full").hidden = !document.fullscreenEnabled;

  viewport.addEventListener("scroll", updateMap);
  new ResizeObserver(updateMap).observe(viewport);
  document.addEventListener("refreshed", label);

  const isReturning = view.zoom !== null;
  view.search = search.value ||= view.search;
  label();
  if (await redraw()) isReturning ? viewport.scrollTo(view.left, view.top) : startView();
})();
