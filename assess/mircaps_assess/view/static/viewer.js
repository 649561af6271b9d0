
// All that the page shows follows from the address after `#`, so Back, reloading and bookmarks work.
const address = () => new URLSearchParams(location.hash.slice(1));
const FILTERS = [...Object.keys(FACET_TITLES), "q", "low", "high"];
const showsRegions = () => address().get("of") === "regions";
const noun = () => (showsRegions() ? "region" : "image");
const pageSize = () => PAGE.pageSizes[`${noun()}s`];
const comparedSets = () => (address().has("left") && address().has("right") ? [address().get("left"), address().get("right")] : null);

let result = null, details = null, shownQuery = null, shownVersion = null, latest = 0, typing = false;

function linkTo(id) {
  const link = address();
  link.set("id", id);
  return `#${link}`;
}

function gridQuery() {
  const query = address();
  for (const name of ["id", "left", "right"]) query.delete(name);
  if (typing && query.has("q")) query.set("typing", 1);
  return query;
}

function setAddress(changes, replace) {
  const next = address();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat().filter(Boolean)) next.append(name, value);
  }
  if (String(next) !== String(address())) history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
}

const go = (changes, replace = false) => (setAddress(changes, replace), render());
const filter = (changes, replace) => go({ ...changes, page: null, id: null }, replace);

function showGrid(query, isNewQuery) {
  const pages = Math.max(1, Math.ceil(result.total / pageSize())), all = counted(result.all, noun());
  document.body.classList.toggle("regions", showsRegions());
  [byId("of-images").ariaPressed, byId("of-regions").ariaPressed] = [!showsRegions(), showsRegions()];
  for (const option of document.querySelectorAll("#order .sized")) option.hidden = !showsRegions();
  byId("total").textContent = result.total === result.all ? all : `${formatted(result.total)} of ${all}`;
  byId("clear").hidden = !FILTERS.some((name) => query.has(name));
  byId("use").disabled = !result.total;
  if (document.activeElement !== byId("search")) byId("search").value = query.get("q") ?? "";
  byId("order").value = query.get("order") ?? "";
  byId("pager").hidden = pages === 1;
  Object.assign(byId("page"), { value: result.page, max: pages });
  byId("pages").textContent = `of ${formatted(pages)}`;
  byId("page-before").disabled = result.page === 1;
  byId("page-after").disabled = result.page === pages;
  const why = result.all ? `No ${noun()} matches. Use fewer words, or clear a filter.` : `There are no ${noun()}s.`;
  Object.assign(byId("empty"), { hidden: result.total > 0, textContent: why });
  byId("report").hidden = !result.report;
  byId("compare").hidden = result.sets.length < 2;
  grid.show(isNewQuery);
  showFilters(result, query, filter);
}

/** `answer` is what a save brought for its `query` and `id`. With `refresh`, the dataset has changed. */
async function render({ answer, query: answered, id: answeredId, refresh = Boolean(answer) } = {}) {
  const turn = ++latest, query = gridQuery(), id = address().get("id"), sets = comparedSets();
  const isNewQuery = String(query) !== shownQuery, wasOpen = details?.image.image_id;
  const staysOpen = Boolean(wasOpen) && (id === wasOpen || Boolean(id?.startsWith(`${wasOpen}#`)));
  if (refresh) shownVersion = null;
  document.body.ariaBusy = String(isNewQuery);
  try {
    // An open image shows its edit first. `follow` brings the grid up to date.
    const isQuick = Boolean(answer?.details) && !isNewQuery;
    if (isNewQuery || (!shownVersion && !isQuick)) {
      const page = answer?.grid && String(answered) === String(query) ? answer.grid : await dataset.grid(query);
      if (turn !== latest) return;
      [result, shownQuery] = [page, String(query)];
      showGrid(query, isNewQuery);
    }
    let image = staysOpen && shownVersion ? details.image : null, problem = "";
    try {
      if (id) image ??= (staysOpen && answeredId === wasOpen && answer.details) || (await dataset.details(id));
    } catch (error) {
      if (error.status !== 404) throw error;
      problem = error.message;
    }
    const compared = sets && image && (await dataset.compared([image.image_id], sets));
    if (turn !== latest) return;
    if (!isQuick) shownVersion = result.version;
    if (id && !image) {
      // An image that this tab dropped gives way to the next one.
      const next = answer && result.cards[grid.at];
      if (next) grid.moveTo(grid.at, { focus: false });
      await go({ id: next?.opens }, true);
      return answer || showUnsaved(problem);
    }
    showImage(image, id, compared, refresh);
    grid.paint();
    [byId("sets").hidden, byId("compare").ariaPressed] = [!sets, Boolean(sets)];
    document.body.classList.toggle("comparing", Boolean(sets));
    ["left", "right"].forEach((side, at) => sets && setOptions(byId(side), result.sets, sets[at]));
    showProblem("");
    document.body.ariaBusy = "false";
    const ofCards = sets && !image && (await dataset.compared([...new Set(result.cards.map((card) => card.image_id))], sets));
    if (turn === latest) grid.showCompared(ofCards);
  } catch (error) {
    if (turn === latest) showProblem(error.message), (document.body.ariaBusy = "false");
  }
}

function showImage(image, id, compared, refresh) {
  const before = details;
  document.body.classList.toggle("open", Boolean(image));
  if (!image || details?.key !== `${image.image_id} ${image.version}`) [details, boxDraft] = [image && new Details(image), null];
  if (!image) {
    byId("image").replaceChildren();
    byId("masks").parentNode.hidden = true;
    if (before) grid.moveTo(grid.at, { focus: document.activeElement === document.body });
    return;
  }
  if (EDITABLE) details.stage.onDragged = onBoxDragged;
  const isElsewhere = details !== before || (!refresh && id !== (details.selected?.region_id ?? image.image_id));
  // Redrawing what has not changed could take a button from under a click.
  const drawn = JSON.stringify([image, compared, result.terms]);
  if (drawn !== details.drawn) details.show(image, compared), (details.drawn = drawn);
  if (!isElsewhere) return;
  const card = result.cards.find(({ opens }) => opens === id), isAboutCaption = result.terms.length > 0 || (card?.score != null && /est$/.test(byId("order").value));
  details.select(id, { toHit: true, caption: isAboutCaption && card?.caption });
  const ofImage = result.cards.findIndex((card) => card.image_id === image.image_id), own = result.cards.findIndex((card) => card.id === id);
  if (own >= 0 || result.cards[grid.at]?.image_id !== image.image_id) grid.moveTo(own >= 0 ? own : ofImage, { focus: false });
  else grid.moveTo(grid.at, { focus: false });
  // A region that would be a speck is brought closer.
  const bbox = details.selected?.bbox;
  if (bbox && Math.max(bbox[2] / image.width, bbox[3] / image.height) < 0.06) details.stage.zoomTo([bbox[0] - bbox[2], bbox[1] - bbox[3], 3 * bbox[2], 3 * bbox[3]]);
  else if (details === before) details.stage.show(details.stage.frame);
}

/** Goes to the next card, or with -1 to the one before, through the pages. */
async function step(direction) {
  // If the open image no longer passes the filters, the next one already has its place.
  const hasLeft = details && grid.at >= 0 && result.cards[grid.at].id !== grid.id;
  let at = grid.at < 0 ? 0 : grid.at + (hasLeft && direction > 0 ? 0 : direction);
  if (!result.cards[at]) {
    if (!(await turnPage(direction))) return;
    at = direction > 0 ? 0 : result.cards.length - 1;
  }
  grid.moveTo(at, { focus: !details });
  if (details) await go({ id: result.cards[at].opens }, true);
}

async function turnPage(direction) {
  const page = result.page + direction;
  if (page < 1 || (page - 1) * pageSize() >= result.total) return false;
  await go({ page }, Boolean(details));
  return true;
}

function stepItem(direction, onlyObjects) {
  const items = details.items, at = items.indexOf(document.activeElement);
  const ahead = direction > 0 ? items.slice(at + 1) : items.slice(0, at < 0 ? items.length : at).reverse();
  const next = ahead.find(({ about }) => !onlyObjects || about.caption === undefined);
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: "nearest" });
}

async function copy(text, what) {
  await navigator.clipboard.writeText(text);
  byId("saved").textContent = `Copied ${what}`;
}

async function showCommands() {
  const query = gridQuery(), commands = await dataset.commands(query);
  const saveIds = async () => {
    const file = new Blob([(await dataset.ids(query)).join("\n"), "\n"], { type: "text/plain" });
    el("a", { href: URL.createObjectURL(file), download: "ids.txt" }).click();
  };
  const line = (title, text) => text && el("div.command", {}, el("h3", {}, title), el("pre", {}, text), el("button.small", { onclick: () => copy(text, `the ${title.toLowerCase()}`) }, "Copy"));
  showDialog(
    el(
      "div", {},
      el("h2", {}, `Use ${result.total === 1 ? "this" : "these"} ${counted(result.total, noun())}`),
      line("Command", commands.command), line("Python call", commands.python), commands.note && el("p.soft", {}, commands.note),
      el(
        "div.buttons", {},
        el("button.primary", { autofocus: true, onclick: () => saveIds().catch((error) => showProblem(error.message)) }, "Save ids.txt"),
        el("button", { onclick: () => byId("dialog").close() }, "Close"),
      ),
    ),
  );
}

function showKeys() {
  const NAMES = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", " ": "Space", Escape: "Esc" };
  const row = ({ keys, title }) => [el("dt", {}, el("kbd", {}, NAMES[keys[0]] ?? keyName(keys[0]))), el("dd", {}, title)];
  const list = (title, edits) => section(title, "", el("dl", {}, Object.keys(ACTIONS).filter(allowed).map((name) => ACTIONS[name]).filter((action) => Boolean(action.edits) === edits).flatMap(row)));
  showDialog(el("div.keys", {}, list("Looking", false), EDITABLE && list("Editing", true)));
}

/** What an action applies to: what its button stands beside, the focused line, the selected box, the image or cards. */
function thingsFor(about) {
  if (!details) return grid.targets.map((card) => ({ ...card, category: card.boxes[0]?.[4], isRegion: showsRegions() }));
  const { id, caption } = about ?? document.activeElement.about ?? { id: details.selected?.region_id ?? details.image.image_id };
  const object = details.objectWith(id);
  return [{ ...(object ?? details.image), id, caption, object, isRegion: Boolean(object) }];
}

const dropCaption = ({ id, caption }) => save("caption dropped", { id, field: "caption", old: caption, new: "" });

// `needs` is an open "image", or "things" to act on.
const ACTIONS = {
  before: { keys: ["ArrowLeft"], title: "Previous image or region", run: () => step(-1) },
  after: { keys: ["ArrowRight"], title: "Next image or region", run: () => step(1) },
  down: { keys: ["ArrowDown"], title: "Next row, caption or object", run: () => (details ? stepItem(1) : grid.moveByRow(1)) },
  up: { keys: ["ArrowUp"], title: "Previous row, caption or object", run: () => (details ? stepItem(-1) : grid.moveByRow(-1)) },
  nextObject: { keys: ["j"], title: "Next object", needs: "image", run: () => stepItem(1, true) },
  previousObject: { keys: ["k"], title: "Previous object", needs: "image", run: () => stepItem(-1, true) },
  "page-after": { keys: ["]"], title: "Next page", run: () => turnPage(1) },
  "page-before": { keys: ["["], title: "Previous page", run: () => turnPage(-1) },
  back: { keys: ["Escape"], title: "Let go, then back to the grid", run: () => (details?.pinned.length ? details.select(null) : details ? go({ id: null }) : (grid.marks.clear(), grid.paint())) },
  find: { keys: ["/"], title: "Search", run: () => byId("search").select() },
  filters: { keys: ["f"], title: "Go to the filters", run: () => (document.body.classList.add("filtering"), byId("facets").querySelector("input")?.focus()) },
  regions: { keys: ["g"], title: "Grid of images, or of regions", run: () => showKind(!showsRegions()) },
  closer: { keys: ["+", "="], title: "Zoom in (or the wheel)", needs: "image", run: () => details.stage.zoom(0.7) },
  further: { keys: ["-"], title: "Zoom out", needs: "image", run: () => details.stage.zoom(1 / 0.7) },
  fit: { keys: ["z", "0"], title: "Zoom to the object, or back", needs: "image", run: () => details.stage.zoomTo(details.stage.view === details.stage.frame && details.selected ? details.selected.bbox : details.stage.frame) },
  showBoxes: { keys: ["b"], title: "Hide or show boxes", run: () => byId("boxes").click() },
  showMasks: { keys: ["m"], title: "Hide or show masks", run: () => byId("masks").click() },
  compare: { keys: ["v"], title: "Compare caption sets", run: () => go(comparedSets() || result.sets.length < 2 ? { left: null, right: null } : { left: result.sets[0][0], right: result.sets[1][0] }, true) },
  copy: { keys: ["i"], title: "Copy the id", needs: "things", run: (things) => copy(things.map(({ id }) => id).join("\n"), named(things, "id")) },
  use: { keys: ["s"], title: "The command for what is shown, and its ids", run: () => result.total && showCommands() },
  help: { keys: ["?"], title: "These keys", run: showKeys },
  change: { keys: ["Enter", "e"], title: "Rewrite the caption, or move and resize the box", edits: true, needs: "image", run: ([{ id, caption, object }]) => (caption ? drafts.open(id, caption) : object && startBoxDraft(object)) },
  caption: { keys: ["c"], title: "Add a caption", edits: true, needs: "image", run: ([{ id }]) => drafts.open(id, "") },
  box: { keys: ["n"], title: "New box (or drag on the image)", edits: true, needs: "image", run: () => startBoxDraft() },
  relabel: { keys: ["l"], title: "Change the box's class", edits: true, needs: "things", run: (things) => things[0].isRegion && relabel(things) },
  accept: { keys: ["a"], title: "Accept a proposed box", edits: true, needs: "things", run: (things) => decide(things.filter((thing) => thing.isRegion && thing.proposed), "accept") },
  drop: { keys: ["Delete", "Backspace"], title: "Drop the caption, box or card; reject a proposed box", edits: true, needs: "things", run: (things) => (details && things[0].caption ? dropCaption(things[0]) : (!details || things[0].isRegion) && decide(things, "drop")) },
  dropImage: { keys: ["x"], title: "Drop the open image", edits: true, needs: "image", run: () => decide([{ id: details.image.image_id }], "drop") },
  tag: { keys: ["t"], title: "Put on or take off a tag", edits: true, needs: "things", run: tag },
  mark: { keys: [" "], title: "Mark a card, to edit several at once", edits: true, needs: "things", run: () => !details && grid.at >= 0 && grid.mark(grid.at) },
  tagAll: { keys: ["T"], title: "Tag all that the filters show", edits: true, run: () => editAll("tag") },
  dropAll: { keys: ["X"], title: "Drop all that the filters show", edits: true, run: () => editAll("drop") },
  undo: { keys: ["u"], title: "Undo (or Ctrl+Z)", edits: true, run: undo },
};

const allowed = (name) => EDITABLE || !ACTIONS[name].edits;
const keyName = (key) => (/^[A-Z]$/.test(key) ? `Shift+${key}` : key.length === 1 ? key.toUpperCase() : key);
const titleOf = (name) => `${ACTIONS[name].title} (${keyName(ACTIONS[name].keys[0]).replace("Arrow", "")})`;
const showKind = (regions) => filter({ of: regions && "regions", has: null, order: /est$/.test(address().get("order")) && !result.score ? null : address().get("order") });

/** Says whether the action applies just now. */
function perform(name, about) {
  const { needs, run } = ACTIONS[name], things = result ? thingsFor(about) : [];
  if (!result || !allowed(name) || (needs === "image" && !details) || (needs && !things.length)) return false;
  Promise.resolve(run(things)).catch((error) => showProblem(error.message));
  return true;
}

onkeydown = (event) => {
  const { key, target } = event, withControl = event.ctrlKey || event.metaKey;
  const inField = target.matches("input:not([type=checkbox]), select, textarea");
  if (byId("dialog").open) return;
  if (target === byId("search") && key === "Enter") return finishSearch(true);
  if (inField) return void (key === "Escape" && (event.preventDefault(), target.blur()));
  if (boxDraft && !withControl && boxDraftKey(event)) return event.preventDefault();
  if (withControl && !event.shiftKey && key === "z") return void (perform("undo") && event.preventDefault());
  const isNative = (key === "Enter" && target.matches("a, button")) || (key === " " && target.matches("button, input"));
  const name = Object.keys(ACTIONS).find((name) => ACTIONS[name].keys.includes(key));
  // A key that is held down must not drop card after card.
  const isBeingSaved = target.matches(".editor") && ["change", "drop"].includes(name);
  if (!name || isNative || isBeingSaved || isNotOurs(event) || (event.repeat && ACTIONS[name].edits)) return;
  if (perform(name)) event.preventDefault();
};

/** From here on the last word counts as whole. A whole id opens what it names. */
async function finishSearch(leaving) {
  clearTimeout(typed);
  const q = byId("search").value, isNew = q !== (address().get("q") ?? "");
  typing = false;
  if (leaving) byId("search").blur();
  await (isNew ? filter({ q }, address().has("q")) : render());
  if (leaving && result.exact) await go({ id: result.exact });
}

// The server rewrites shards only while the page is left alone, because that would hold up an edit.
// Someone who looks at an image for a few seconds has not left; someone who turns to another window has.
let lastTouched = -Infinity;
const isInUse = () => document.hasFocus() && performance.now() - lastTouched < 60_000;
for (const type of ["keydown", "pointermove", "wheel"]) addEventListener(type, () => (lastTouched = performance.now()), { capture: true, passive: true });

/** Follows what other commands and tabs change. */
async function follow() {
  try {
    const version = !document.hidden && (await dataset.version(isInUse()));
    const isOutdated = version && (version !== shownVersion || !byId("problem").hidden);
    if (isOutdated && !savesWaiting && document.body.ariaBusy !== "true") await render({ refresh: true });
  } catch (error) {
    showProblem(error.message);
  }
  setTimeout(follow, 700);
}

document.title = `${PAGE.name} · mircaps view`;
document.body.classList.toggle("editable", EDITABLE);
Object.assign(byId("notice"), { textContent: PAGE.notice, title: PAGE.notice, hidden: !PAGE.notice });

let typed;
const whenTyped = (name) => ({ target, inputType }) => {
  clearTimeout(typed);
  if (name === "q" && inputType === "insertFromPaste" && target.value.includes("/")) return finishSearch(true);
  typing = name === "q";
  document.body.ariaBusy = "true";
  typed = setTimeout(() => filter({ [name]: target.value }, address().has(name)), 90);
};
byId("search").oninput = whenTyped("q");
// A card that is clicked must still be there when the click lands, so only a key or the filters end the typing.
byId("search").onblur = ({ relatedTarget }) => typing && !byId("grid").contains(relatedTarget) && finishSearch(false);
byId("low").oninput = whenTyped("low");
byId("high").oninput = whenTyped("high");
byId("score").onchange = ({ target }) => filter({ score: target.value, low: null, high: null });
byId("order").onchange = ({ target }) => filter({ order: target.value });
byId("order").onpointerup = byId("left").onpointerup = byId("right").onpointerup = ({ currentTarget }) =>
  currentTarget.addEventListener("change", () => currentTarget.blur(), { once: true });
byId("clear").onclick = () => filter(Object.fromEntries(FILTERS.map((name) => [name, null])));
byId("page").onchange = ({ target }) => go({ page: target.value, id: null });
byId("close").onclick = () => go({ id: null });
byId("of-images").onclick = () => showKind(false);
byId("of-regions").onclick = () => showKind(true);
byId("dismiss").onclick = () => showUnsaved("");
byId("toggle-filters").onclick = () => document.body.classList.toggle("filtering");
for (const side of ["left", "right"]) byId(side).onchange = ({ target }) => go({ [side]: target.value }, true);
for (const name of ["before", "after", "page-before", "page-after", "compare", "use", "help", "undo"]) {
  Object.assign(byId(name), { onclick: () => perform(name), title: titleOf(name) });
}
for (const layer of ["boxes", "masks"]) {
  byId(layer).onchange = ({ target }) => document.body.classList.toggle(`no-${layer}`, !target.checked);
}

if (!location.hash && PAGE.start) history.replaceState(null, "", `#${PAGE.start}`);
onhashchange = () => render();
showSaveState("");
render().then(() => dataset.version && follow());
