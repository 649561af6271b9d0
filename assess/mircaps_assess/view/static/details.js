
/** The text, with what the search matched in <mark>. */
function marked(text, terms = result.terms) {
  if (!terms.length) return [text];
  const letter = String.raw`[[\p{L}\p{N}\p{M}]--[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}]]`;
  const anyOf = (spellings) => `(?:${spellings.join("|").replaceAll("'", "['’]")})`;
  const patterns = terms.map(
    ({ words, prefix }) => words.map(anyOf).join(String.raw`[^\p{L}\p{N}]*`) + (prefix ? `${letter}*` : `(?!['’]?${letter})`),
  );
  const pieces = text.split(new RegExp(`(?<!${letter})(${patterns.join("|")})`, "iv"));
  return pieces.map((piece, at) => (at % 2 ? el("mark", {}, piece) : piece));
}

/** Hovering over the node, or giving it the focus, lights these objects. */
function linked(node, numbers) {
  node.dataset.objects = numbers.join(" ");
  return coloured(node, numbers[0]);
}

const objectsOf = (node) => node?.closest?.("[data-objects]")?.dataset.objects.split(" ").map(Number) ?? [];

/** A line that the arrow keys stop at. The keys that edit act on what it is `about`. */
const item = (name, about, ...children) => el(`${name}.item`, { tabIndex: 0, about }, ...children);

/** A small button that does what a key does, to the thing that it stands beside. */
function actionButton(label, action, about) {
  const onclick = (event) => (event.stopPropagation(), perform(action, about));
  // Pressing it leaves the focus where it is, so that the keys go on from there.
  const onmousedown = (event) => event.preventDefault();
  return allowed(action) && el("button.small", { onclick, onmousedown, tabIndex: -1, title: titleOf(action) }, label);
}

function section(title, remark, ...content) {
  return el("section", {}, el("h3", {}, title, remark && el("span", {}, remark)), ...content);
}

function captionParts({ text, aspect, origin, score, clip }) {
  return [
    aspect && el("small.aspect", {}, aspect),
    el("span", { dir: "auto" }, marked(text)),
    origin === "human" && el("small.edited", {}, "edited"),
    score != null && el("small.score", { title: "Caption score" }, score.toFixed(2)),
    clip != null && el("small.score", { title: "CLIPScore" }, `CLIP ${clip.toFixed(1)}`),
  ];
}

function captionList(id, captions) {
  const line = (caption) => {
    const about = { id, caption: caption.text };
    const node = item("li", about, captionParts(caption), actionButton("×", "drop", about));
    node.title = [caption.origin, caption.note].filter(Boolean).join("\n");
    node.onclick = () => getSelection().isCollapsed && perform("change", about);
    return drafts.editorFor(id, caption.text) ?? node;
  };
  return el("ul.captions", {}, captions.map(line), drafts.otherEditors(id, captions));
}

/** Two sets' captions side by side, those of one aspect on one line. */
function comparedCaptions(id, sides) {
  const lines = new Map();
  sides.forEach((side, column) => {
    const seen = [];
    for (const caption of side[id] ?? []) {
      const key = `${caption.aspect} ${seen.filter((aspect) => aspect === caption.aspect).length}`;
      seen.push(caption.aspect);
      if (!lines.has(key)) lines.set(key, [null, null]);
      lines.get(key)[column] = caption;
    }
  });
  // Where no aspect is on both sides, as with imported captions, each side is simply a list.
  const columns = [0, 1].map((column) => [...lines.values()].map((line) => line[column]));
  const [left, right] = [...lines.values()].some(([one, other]) => one && other) ? columns : columns.map((own) => own.filter(Boolean));
  const cell = (side, own, at) => el(`div.${side}`, {}, own[at] ? captionParts(own[at]) : !at && !own.some(Boolean) && el("span.soft", {}, "None"));
  const count = Math.max(left.length, right.length);
  return el("div.compared", {}, [...Array(count).keys()].flatMap((at) => [cell("left", left, at), cell("right", right, at)]));
}

function tagList(id, tags) {
  const remove = (tag) => EDITABLE && el("button", { ariaLabel: `Take off the tag ${tag}`, onclick: () => untag([id], tag) }, "×");
  return tags.map((tag) => el("span.tag.own", {}, tag, remove(tag)));
}

/** The open image: its stage, and beside it the text. Whatever is hovered lights all that is linked to it. */
class Details {
  // The objects that stay lit, by id. If there is just one, it is selected.
  pinned = [];

  constructor(image) {
    this.key = `${image.image_id} ${image.version}`;
    this.stage = new Stage(image);
    [this.text, this.boxTools] = [el("div.text"), el("div")];
    this.hint = el("p.hint", { hidden: true });
    this.stage.node.append(this.hint);
    const pane = byId("image");
    // Only a pointer that moves lights anything, and one that merely crosses the image does not dim it.
    let under;
    pane.onpointermove = ({ target }) => target !== under && this.light(objectsOf((under = target)), this.text.contains(target));
    pane.onpointerleave = () => this.light((under = []));
    pane.onclick = (event) => {
      if (!this.stage.node.contains(event.target) || boxDraft) return;
      const [number] = objectsOf(this.stage.shapeAt(event));
      this.select(this.image.objects[number]?.region_id);
    };
    this.text.addEventListener("focusin", ({ target }) => this.restoring || this.pin(objectsOf(target).map((at) => this.image.objects[at].region_id)));
    pane.replaceChildren(this.stage.node, this.text);
  }

  get items() {
    return [...this.text.querySelectorAll(".item")];
  }

  get selected() {
    return this.pinned.length === 1 ? this.objectWith(this.pinned[0]) : undefined;
  }

  objectWith(id) {
    return this.image.objects.find((object) => object.region_id === id);
  }

  /** Shows the image as it is now. The zoom, the scrolling and the focus stay. */
  show(image = this.image, compared = this.compared) {
    const focused = document.activeElement, hadFocus = this.text.contains(focused), place = this.items.indexOf(focused);
    if (image !== this.image) this.stage.setObjects(image.objects);
    Object.assign(this, { image, compared, restoring: true });
    this.text.replaceChildren(...this.sections().filter(Boolean));
    const same = ({ about }) => about.id === focused.about?.id && about.caption === focused.about?.caption;
    const next = hadFocus && (focused.isConnected ? focused : (this.items.find(same) ?? this.items[Math.min(place, this.items.length - 1)]));
    // If the focused line is gone, the one that takes its place is selected.
    this.restoring = !next || next === focused || same(next);
    if (next) next.focus({ preventScroll: true });
    this.restoring = false;
    this.pin(this.pinned.filter((id) => this.objectWith(id)));
    const about = { id: image.image_id };
    byId("heading").replaceChildren(
      ...[
        el("b", {}, image.image_id),
        actionButton("Copy id", "copy", about),
        el("span.tag", {}, image.split),
        image.leaks && el("span.tag.warm", {}, "has a near-duplicate in train"),
      ].filter(Boolean),
    );
    byId("masks").parentNode.hidden = !image.objects.some((object) => object.mask);
  }

  /** Scrolls to an object and keeps it lit. With `toHit`, to the caption that the search or the score was about. */
  select(id, { toHit = false, caption } = {}) {
    const own = this.items.filter(({ about }) => about.id === id);
    const hit = toHit && (own.find(({ about }) => caption && about.caption === caption) ?? own.find((node) => node.about.caption && node.querySelector("mark")));
    const node = hit || (this.objectWith(id) && own[0]);
    if (node) {
      node.focus({ preventScroll: true });
      (node.closest(".entry") ?? node).scrollIntoView({ block: toHit ? "center" : "nearest" });
      node.scrollIntoView({ block: "nearest" });
    } else if (this.text.contains(document.activeElement)) document.activeElement.blur();
    this.pin(objectsOf(node || null).map((at) => this.image.objects[at].region_id));
  }

  pin(ids) {
    if (String(ids) !== String(this.pinned) && boxDraft?.object) endBoxDraft();
    this.pinned = ids;
    if (EDITABLE && !boxDraft && !this.stage.dragging) this.stage.setBox(this.selected?.bbox ?? null);
    this.light();
    this.showBoxTools();
    const id = this.selected?.region_id ?? this.image.image_id;
    if (address().has("id") && address().get("id").startsWith(this.image.image_id)) setAddress({ id }, true);
  }

  showBoxTools() {
    const object = this.selected, about = { id: object?.region_id };
    if (object && object === this.boxTools.object) return;
    const actions = [["Add caption", "caption"], ["Class", "relabel"], ["Tag", "tag"], ["Drop", "drop"], ["Copy id", "copy"]];
    const buttons = object ? actions.map(([label, action]) => actionButton(label, action, about)).filter(Boolean) : [el("small", {}, "Click one to select it")];
    this.boxTools.object = object;
    this.boxTools.replaceChildren(el("b", {}, "Box"), ...buttons);
  }

  light(hovered = [], spotlight = false) {
    const pinned = this.pinned.map((id) => this.image.objects.indexOf(this.objectWith(id)));
    const numbers = [...pinned, ...hovered];
    this.stage.light(numbers, spotlight || pinned.length > 0);
    for (const node of this.text.querySelectorAll("[data-objects]")) {
      node.classList.toggle("lit", objectsOf(node).some((number) => numbers.includes(number)));
    }
  }

  sections() {
    const { image, compared } = this, about = { id: image.image_id };
    const phrase = ({ text, objects }) => (objects.length ? linked(el("span.phrase", { tabIndex: -1 }, marked(text)), objects) : el("span", {}, marked(text)));
    const grounded = compared ? [] : image.grounded;
    const scene = ({ method, phrases }) => section("Grounded caption", method, el("p.grounded", { dir: "auto" }, phrases.map(phrase)));
    const origins = [...new Set(image.captions.map((caption) => caption.origin))].filter(Boolean);
    const facts = {
      File: image.file_name,
      Size: `${image.width} × ${image.height}`,
      Domain: image.domain,
      Licence: image.license,
      Credit: image.attribution,
      Metadata: image.metadata !== "{}" && image.metadata,
    };
    const duplicate = (other) =>
      el("a", { href: linkTo(other.image_id) }, el("img", { alt: "", src: dataset.pixels(other, "card").url }), el("span", {}, other.image_id), el("span.tag", {}, other.split));
    const actions = [["Add caption", "caption"], ["New box", "box"], ["Tag", "tag"], ["Drop image", "dropImage"]];
    return [
      el(
        "div.tools", {},
        EDITABLE && el("div", {}, el("b", {}, "Image"), actions.map(([label, action]) => actionButton(label, action, about))),
        this.boxTools,
      ),
      image.tags.length > 0 && el("p.tags", {}, tagList(image.image_id, image.tags)),
      section(
        "Captions", !compared && origins.join(", "),
        compared ? comparedCaptions(image.image_id, compared) : captionList(image.image_id, image.captions),
        !compared && !image.captions.length && el("p.soft", {}, "None yet. mircaps caption writes them."),
      ),
      ...grounded.map(scene),
      image.duplicates.length > 0 && section("Near-duplicates", "", el("div.duplicates", {}, image.duplicates.map(duplicate))),
      ...this.objectsByClass(),
      drafts.orphans(image),
      section("Image", "", el("dl", {}, Object.entries(facts).flatMap(([name, value]) => (value ? [el("dt", {}, name), el("dd", {}, value)] : [])))),
    ];
  }

  objectsByClass() {
    const classes = Map.groupBy(this.image.objects.keys(), (number) => this.image.objects[number].category);
    return [...classes]
      .sort(([one], [other]) => one.localeCompare(other))
      .map(([name, numbers]) => section(name, counted(numbers.length, "object"), numbers.map((number) => this.entry(number))));
  }

  entry(number) {
    const object = this.image.objects[number], id = object.region_id, about = { id };
    const [, , width, height] = object.bbox.map(Math.round);
    const described = !this.compared && object.description && !object.captions.some((caption) => caption.text === object.description);
    const facts = [`${width} × ${height}`, object.mask && "mask", object.origin === "human" && "edited"];
    const head = item(
      "div", about,
      el("b", { title: id }, marked(object.category)),
      el("small", {}, facts.filter(Boolean).join(" · ")),
      object.proposed && el("span.tag.warm", { title: "Model-labelled, by mircaps ground --discover" }, "proposed"),
      object.proposed && actionButton("Accept", "accept", about),
      object.proposed && actionButton("Reject", "drop", about),
      tagList(id, object.tags),
    );
    const entry = el("div.entry", {}, head, described && el("p", { dir: "auto" }, marked(object.description)));
    entry.append(this.compared ? comparedCaptions(id, this.compared) : captionList(id, object.captions));
    return linked(entry, [number]);
  }
}
