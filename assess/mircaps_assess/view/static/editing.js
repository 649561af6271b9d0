
// Edits take the form of `mircaps edit`'s file. Each names what it replaces, so the server refuses one that is out of date.
const EDITABLE = Boolean(PAGE.editable);
const pendingIds = new Set();
// This tab's changes, for Undo. They outlast a reload.
const changes = EDITABLE ? JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]") : [];
let saves = Promise.resolve(), savesWaiting = 0, boxDraft = null, lastTag = "", lastClass = "";

/** Sends one write after the ones before it. Gives the answer, or null after saying why it failed. */
function write(route, body, label, seconds = 5) {
  savesWaiting += 1;
  showSaveState("");
  const about = JSON.stringify([route, body.edits?.map(({ id, field }) => [id, field])]);
  // The page goes on waiting after it has said so, because a save that is only slow still counts.
  const why = seconds > 5 ? "So many take a while; the mircaps command shows how far it is." : "The mircaps command has not answered for 5 seconds. Look at its terminal.";
  const warning = !result.upgrading && setTimeout(() => showUnsaved(`Not saved yet: ${label}. ${why}`, about), 5000);
  const send = async () => {
    const query = gridQuery(), id = details?.image.image_id;
    try {
      const answer = await request(route, { ...body, query: String(query), id }, result.upgrading ? 3600 : seconds + 55).finally(() => clearTimeout(warning));
      if (route === "undo") changes.pop();
      else if (answer.commit != null) changes.push({ commit: answer.commit, label, seconds });
      sessionStorage.setItem(location.pathname, JSON.stringify(changes.slice(-200)));
      // That another save failed stays said.
      if ([about, undefined].includes(byId("unsaved").about)) showUnsaved(answer.note ?? "", undefined, "note");
      await render({ answer, query, id });
      return answer;
    } catch (error) {
      showUnsaved(`${error.unanswered ? "Perhaps not saved" : "Not saved"}: ${label}. ${error.message}`, about);
      if (error.status === 409) await render({ refresh: true });
      return null;
    }
  };
  return (saves = saves.then(send).then((answer) => {
    savesWaiting -= 1;
    showSaveState(!answer ? "Not saved" : answer.commit === null ? "Nothing to change" : `Saved: ${label}`);
    return answer;
  }));
}

const save = (label, ...edits) => write("edit", { edits }, label, 5 + Math.floor(edits.length / 4));

function showSaveState(text) {
  byId("saved").textContent = savesWaiting ? (result.upgrading ? "Upgrading the folder's format, once…" : "Saving…") : text;
  Object.assign(byId("undo"), { disabled: !changes.length, title: changes.length ? `Undo: ${changes.at(-1).label} (U)` : "" });
}

function showUnsaved(message, about, className = "") {
  Object.assign(byId("unsaved"), { about, className });
  byId("unsaved").firstChild.textContent = message;
  byId("unsaved").hidden = !message;
}

async function undo() {
  await saves;
  if (changes.length && !savesWaiting) await write("undo", { commit: changes.at(-1).commit }, `undo of ${changes.at(-1).label}`, changes.at(-1).seconds);
}

function showDialog(...content) {
  const dialog = byId("dialog"), before = document.activeElement;
  dialog.replaceChildren(...content.filter(Boolean));
  dialog.onclose = null;
  dialog.onpointerdown = ({ target }) => target === dialog && !dialog.querySelector("input") && dialog.close();
  dialog.showModal();
  return new Promise((closed) => (dialog.onclose = () => closed(before)));
}

/** Asks for a word, or without `value` for a yes. It stays open, with what was typed, until `act` has saved. */
function ask(title, { value, options = [], button = "Save", note, other }, act) {
  const input = value !== undefined && el("input", { value, required: true, maxLength: 200, ariaLabel: title, autocomplete: "off" });
  const choices = el("div.choices"), isNew = el("p.soft"), problem = el("p.failed", { role: "alert" });
  const submit = async (action) => {
    if (form.ariaBusy === "true" || (input && !input.value.trim())) return;
    form.ariaBusy = "true";
    const saved = await action(input && input.value.trim());
    form.ariaBusy = "false";
    if (!saved) problem.textContent = byId("unsaved").firstChild.textContent;
    else if (form.isConnected) document.activeElement.blur(), byId("dialog").close();
  };
  const offer = (typed) => {
    const fitting = options.filter((name) => name.toLowerCase().includes(typed)).sort((one, other) => other.startsWith(typed) - one.startsWith(typed));
    isNew.textContent = typed && !options.some((name) => name.toLowerCase() === typed) ? `“${typed}” is a new name.${fitting.length ? " Tab goes to the choices." : ""}` : "";
    choices.replaceChildren(...fitting.slice(0, 16).map((name) => el("button.small", { type: "button", onclick: () => ((input.value = name), submit(act)) }, name)));
  };
  const form = el(
    "form", { onsubmit: (event) => (event.preventDefault(), submit(act)) },
    el("h2", {}, title), input, choices, isNew, note && el("p.soft", {}, note), problem,
    el(
      "div.buttons", {},
      el("button.primary", {}, button),
      other && el("button", { type: "button", onclick: () => submit(other.act) }, other.label),
      el("button", { type: "button", onclick: () => byId("dialog").close() }, "Cancel"),
    ),
  );
  const closed = showDialog(form);
  if (input) (input.oninput = () => offer(input.value.trim().toLowerCase())), offer(""), input.select();
  return closed.then((before) => details && !before.isConnected && details.select(details.selected?.region_id));
}

/** Captions that are being typed. They outlast a failed save, a change from elsewhere, and a look at other images. */
const drafts = {
  all: [],

  open(id, old) {
    if (details.compared) return go({ left: null, right: null }, true).then(() => this.open(id, old));
    if (!this.all.some((draft) => draft.id === id && draft.old === old)) this.all.push(this.made(id, old));
    details.show();
    this.all.find((draft) => draft.id === id && draft.old === old).field.focus();
  },

  made(id, old) {
    const field = el("textarea", { value: old, rows: 1, dir: "auto", ariaLabel: "Caption" }), note = el("small");
    const draft = { id, old, field, note };
    const close = (caption) => {
      const hadFocus = draft.node.contains(document.activeElement);
      this.all = this.all.filter((other) => other !== draft);
      details?.show();
      const own = details?.items.filter(({ about }) => about.id === id) ?? [];
      if (hadFocus) (own.find(({ about }) => about.caption === caption) ?? own[0])?.focus({ preventScroll: true });
    };
    const submit = async () => {
      const text = oneLine(field.value), before = draft.isStale ? "" : old;
      if (field.readOnly) return;
      if (text === before) return close(old);
      field.readOnly = true;
      // While it is being saved it is a line like any other, so that the next key is not lost.
      draft.node.classList.add("item");
      draft.node.focus({ preventScroll: true });
      const saved = await save(before ? (text ? "caption changed" : "caption dropped") : "caption added", { id, field: "caption", old: before, new: text });
      field.readOnly = false;
      if (saved) return close(text);
      if (document.activeElement === draft.node) field.focus();
      draft.node.classList.remove("item");
      details?.show();
    };
    field.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.key === "Enter") submit();
      else close(old);
    };
    const buttons = [el("button.small.primary", { onclick: submit }, "Save"), el("button.small", { onclick: () => close(old) }, "Cancel")];
    draft.node = el("li.editor", { tabIndex: -1, about: { id, caption: null } }, field, el("div", {}, buttons, note));
    return draft;
  },

  shown(draft, isStale) {
    if (draft.field.readOnly) return draft.node;
    draft.isStale = isStale;
    draft.note.textContent = isStale ? "The caption was changed elsewhere. Save adds yours as one more." : "Enter saves, Esc cancels";
    draft.note.className = isStale ? "failed" : "";
    return draft.node;
  },

  editorFor(id, text) {
    const draft = this.all.find((draft) => draft.id === id && draft.old === text);
    return draft && this.shown(draft, false);
  },

  otherEditors(id, captions) {
    const others = this.all.filter((draft) => draft.id === id && !captions.some((caption) => caption.text === draft.old));
    return others.map((draft) => this.shown(draft, draft.old !== ""));
  },

  /** Those of boxes that were dropped elsewhere. */
  orphans({ image_id, objects }) {
    const own = this.all.filter(({ id }) => id.startsWith(`${image_id}#`) && !objects.some((object) => object.region_id === id));
    return own.length > 0 && section("Typed for a box that is gone", "", el("ul.captions", {}, own.map((draft) => draft.node)));
  },

  get typed() {
    return this.all.filter(({ old, field }) => oneLine(field.value) !== old);
  },
};

const oneLine = (text) => text.trim().replace(/\s+/g, " ");
const named = (ids, one, many = `${one}s`) => (ids.length === 1 ? one : `${ids.length} ${many}`);
const isRegionId = (id) => (details ? id !== details.image.image_id : showsRegions());
const kindOf = (ids) => (isRegionId(ids[0]) ? named(ids, "box", "boxes") : named(ids, "image"));
/** The open image's first, then the most common. */
function knownClasses() {
  const counts = result.counts.category, common = result.categories.toSorted((one, other) => (counts[other] ?? 0) - (counts[one] ?? 0));
  return [...new Set([...(details?.image.objects ?? []).map((object) => object.category), ...common])];
}

const knownTags = () => Object.keys(result.counts.tag ?? {});

const untag = (ids, tag) => save(`tag ${tag} taken off`, ...ids.map((id) => ({ id, field: "tag", old: tag, new: "" })));

function tag(things) {
  const ids = things.map(({ id }) => id), having = (name) => things.filter(({ tags }) => tags.includes(name)).map(({ id }) => id);
  const putOn = (name) => save(`${kindOf(ids)} tagged ${(lastTag = name)}`, ...ids.map((id) => ({ id, field: "tag", old: "", new: name })));
  const other = things.some(({ tags }) => tags.length) && { label: "Take it off", act: (name) => !having(name).length || untag(having(name), name) };
  return ask(`Tag ${ids.length === 1 ? "the " : ""}${kindOf(ids)}`, { value: lastTag, options: knownTags(), button: "Tag", other }, putOn);
}

function relabel(things) {
  const act = (name) => save(`${kindOf(things.map(({ id }) => id))} relabelled ${(lastClass = name)}`, ...things.map(({ id, category }) => ({ id, field: "category", old: category, new: name })));
  return ask(things.length === 1 ? "Class" : `Class of ${things.length} boxes`, { value: things[0].category, options: knownClasses() }, act);
}

/** In the grid the cursor moves on at once, so that the next key need not wait for this save. */
async function decide(things, field) {
  const ids = things.map(({ id }) => id).filter((id) => !pendingIds.has(id));
  if (!ids.length) return;
  for (const id of ids) pendingIds.add(id);
  if (!details) {
    const next = result.cards.findIndex((card, at) => at > grid.at && !pendingIds.has(card.id));
    if (!grid.marks.size && next >= 0) grid.moveTo(next);
    grid.marks.clear();
    grid.paint();
  }
  await save(`${kindOf(ids)} ${field === "drop" ? "dropped" : "accepted"}`, ...ids.map((id) => ({ id, field })));
  for (const id of ids) pendingIds.delete(id);
  grid.paint();
}

/** The server refuses if the filters no longer leave what the page said. */
function editAll(field) {
  const { total, digest } = result, all = `all ${counted(total, noun())}`;
  const send = (change, label) => write("edit-all", { digest, field, ...change }, label, 3600);
  if (!total) return;
  if (field === "drop") return ask(`Drop ${all}?`, { button: "Drop them", note: "They leave the rows. Undo brings them back." }, () => send({}, `${all} dropped`));
  const other = knownTags().length > 0 && { label: "Take it off", act: (name) => send({ old: name }, `tag ${name} taken off ${all}`) };
  return ask(`Tag ${all}`, { value: lastTag, options: knownTags(), button: "Tag", other }, (name) => send({ new: (lastTag = name) }, `${all} tagged ${name}`));
}

function showBulkActions() {
  const proposed = grid.targets.some((card) => card.proposed);
  const ofMarked = [["Tag", "tag"], showsRegions() && ["Class", "relabel"], showsRegions() && proposed && ["Accept", "accept"], ["Drop", "drop"]];
  const actions = grid.marks.size ? [...ofMarked.filter(Boolean), ["Unmark", "back"]] : [["Tag all…", "tagAll"], ["Drop all…", "dropAll"]];
  const key = JSON.stringify([actions, grid.marks.size, result.total > 0]);
  if (!EDITABLE || byId("bulk").key === key) return;
  const button = ([label, action]) => el("button", { onclick: () => perform(action), title: titleOf(action), disabled: !result.total }, label);
  byId("bulk").key = key;
  byId("bulk").replaceChildren(grid.marks.size ? el("b", {}, `${grid.marks.size} marked`) : "", ...actions.map(button));
}

/** Starts moving an object's box with the keys, or without one, a new box. */
function startBoxDraft(object) {
  const { stage } = details, [x, y, width, height] = stage.view;
  if (!object) details.select(null);
  boxDraft = { object };
  stage.drawing = !object;
  stage.setBox(object?.bbox ?? stage.moved([0, 0, Math.round(width / 4), Math.round(height / 4)], "", Math.round(x + width * 0.375), Math.round(y + height * 0.375)));
  const keys = `Arrows move, with Shift resize, with Alt by one pixel. Enter saves, Esc cancels.`;
  Object.assign(details.hint, { textContent: object ? keys : `Drag to draw. ${keys}`, hidden: false });
}

function endBoxDraft() {
  boxDraft = null;
  if (!details) return;
  [details.hint.hidden, details.stage.drawing] = [true, false];
  details.stage.setBox(details.selected?.bbox ?? null);
}

/** After a failure the box stays where it was put, and Enter tries again. */
async function saveBoxDraft() {
  const draft = boxDraft, { object } = draft, bbox = details.stage.box.join(" "), id = details.image.image_id;
  if (object) {
    const old = object.bbox.join(" ");
    draft.isSaving = true;
    const saved = old === bbox || (await save("box moved", { id: object.region_id, field: "bbox", old, new: bbox }));
    draft.isSaving = false;
    if (draft !== boxDraft) return;
    // A second try replaces the box as it now is, which the user can see by then.
    draft.object = details.objectWith(object.region_id);
    if (saved || !draft.object) endBoxDraft();
    else Object.assign(details.hint, { textContent: "Not saved. Enter tries again, Esc cancels.", hidden: false });
    return;
  }
  let made;
  const act = async (name) => (made = await save(`${(lastClass = name)} drawn`, { id, field: "region", old: "", new: `${name} ${bbox}` }));
  await ask("Class of the new box", { value: lastClass, options: knownClasses() }, act);
  endBoxDraft();
  if (made) details?.select(made.regions[0]);
}

function onBoxDragged(_, isNew) {
  if (boxDraft?.isSaving) return;
  if (isNew) (boxDraft = { object: undefined }), details.select(null);
  boxDraft ??= { object: details.selected };
  saveBoxDraft();
}

/** The keys while a box is being placed. Says whether the key was one of them. */
function boxDraftKey({ key, shiftKey, altKey }) {
  const { stage } = details, step = altKey ? 1 : Math.max(1, Math.round(stage.view[2] / 100));
  const way = { ArrowLeft: [-step, 0], ArrowRight: [step, 0], ArrowUp: [0, -step], ArrowDown: [0, step] }[key];
  if (boxDraft.isSaving) return true;
  if (way) stage.setBox(stage.moved(stage.box, shiftKey ? "se" : "", ...way));
  else if (key === "Enter") saveBoxDraft();
  else if (key === "Escape") endBoxDraft();
  return !["+", "=", "-", "0", "Tab"].includes(key) && key.length > 0 && !/^F\d/.test(key);
}

addEventListener("beforeunload", (event) => (savesWaiting || drafts.typed.length) && event.preventDefault());
