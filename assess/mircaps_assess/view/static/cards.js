
/** The part of its image that a card shows: the middle of a very long one, or a square around a region. */
function windowOf({ id, image_id, width, height, boxes }) {
  if (id !== image_id) {
    const [x, y, w, h] = boxes[0], side = Math.max(w, h, 8) * 1.2;
    return [x + (w - side) / 2, y + (h - side) / 2, side, side];
  }
  const ratio = clamped(width / height, 0.6, 2.4), [w, h] = [Math.min(width, height * ratio), Math.min(height, width / ratio)];
  return [(width - w) / 2, (height - h) / 2, w, h];
}

function cardOf(card) {
  const isRegion = card.id !== card.image_id, view = windowOf(card), percent = (share) => `${100 * share}%`;
  const { url, frame } = dataset.pixels(card, isRegion ? "crop" : "card", isRegion && view);
  const unreadable = ({ target }) => target.replaceWith(el("small", {}, "Cannot be shown"));
  const pixels = el("img", { loading: "lazy", alt: "", src: url, draggable: false, onerror: unreadable });
  Object.assign(pixels.style, {
    left: percent((frame[0] - view[0]) / view[2]),
    top: percent((frame[1] - view[1]) / view[3]),
    width: percent(frame[2] / view[2]),
    height: percent(frame[3] / view[3]),
  });
  const boxes = card.boxes.map((box) => coloured(rectangle(box), result.categories.indexOf(box[4])));
  const [, , width, height, category] = card.boxes[0] ?? [];
  const caption = card.caption ? el("p", { dir: "auto" }, marked(card.caption)) : !isRegion && el("p.soft", {}, "No caption");
  const node = el(
    "a.card", { title: card.id, card },
    el(
      "div.thumb", {},
      pixels,
      svg("svg", { viewBox: view.join(" "), preserveAspectRatio: "none" }, boxes),
      EDITABLE && el("span.tick", { title: "Mark it (Space). With Shift, all up to here" }),
      el("span.flags", {}, [card.proposed && "proposed", ...card.tags].filter(Boolean).map((flag) => el("span", {}, flag))),
      card.score != null && el("span.badge", { title: "The score of the caption below" }, card.score.toFixed(2)),
    ),
    isRegion && el("small", {}, el("b", {}, marked(category)), ` ${Math.round(width)} × ${Math.round(height)}`),
    caption,
    !isRegion && el("small", {}, `${card.id.split("/")[0]} · ${card.split} · ${counted(card.objects, "object")}`),
  );
  node.dataset.id = card.id;
  node.style.setProperty("--ratio", view[2] / view[3]);
  return node;
}

/** The page of cards, with a cursor and the marks that say what an edit applies to. */
const grid = {
  // Where the cursor is, and on which card. When that card leaves, the next one has its place.
  at: -1,
  id: null,
  marks: new Set(),

  get nodes() {
    return [...byId("grid").children];
  },

  /** The marked cards, or else the one with the cursor. */
  get targets() {
    return result.cards.filter((card, at) => (this.marks.size ? this.marks.has(card.id) : at === this.at));
  },

  /** Cards that have not changed stay as they are, so that nothing flickers. */
  show(isNewQuery) {
    const hadFocus = byId("grid").contains(document.activeElement), before = new Map(this.nodes.map((node) => [node.key, node]));
    const nodes = result.cards.map((card) => {
      const key = JSON.stringify([card, result.terms, result.categories.length]);
      return Object.assign(before.get(key) ?? cardOf(card), { key });
    });
    const kept = new Set(nodes);
    for (const node of before.values()) if (!kept.has(node)) node.remove();
    nodes.forEach((node, at) => byId("grid").children[at] === node || byId("grid").insertBefore(node, byId("grid").children[at] ?? null));
    this.marks = new Set(isNewQuery ? [] : result.cards.map((card) => card.id).filter((id) => this.marks.has(id)));
    const found = result.cards.findIndex((card) => card.id === this.id);
    this.at = isNewQuery || found >= 0 ? found : Math.min(this.at, nodes.length - 1);
    if (isNewQuery) byId("grid").scrollTo(0, 0);
    if (hadFocus) nodes[this.at]?.focus({ preventScroll: true });
    this.paint();
  },

  moveTo(at, { focus = true } = {}) {
    [this.at, this.id] = [at, result.cards[at]?.id];
    this.nodes[at]?.scrollIntoView({ block: "nearest", inline: "center" });
    if (focus) this.nodes[at]?.focus({ preventScroll: true });
    this.paint();
  },

  /** To the nearest card in the row below, or with -1 above. */
  moveByRow(direction) {
    if (this.at < 0) return this.moveTo(0);
    const places = this.nodes.map((node) => node.getBoundingClientRect()), here = places[this.at];
    const distance = (place) => ((place.y - here.y) * direction > 4 ? Math.abs(place.y - here.y) * 1000 + Math.abs(place.x + place.width / 2 - here.x - here.width / 2) : Infinity);
    const distances = places.map(distance), least = Math.min(...distances);
    if (least < Infinity) this.moveTo(distances.indexOf(least));
  },

  mark(at, isRange) {
    const [from, to] = isRange && this.at >= 0 ? [Math.min(at, this.at), Math.max(at, this.at)] : [at, at];
    for (const { id } of result.cards.slice(from, to + 1)) if (isRange || !this.marks.delete(id)) this.marks.add(id);
    this.moveTo(at);
  },

  paint() {
    this.nodes.forEach((node, at) => {
      node.href = linkTo(node.card.opens);
      node.classList.toggle("current", at === this.at);
      node.classList.toggle("marked", this.marks.has(node.card.id));
      node.classList.toggle("pending", pendingIds.has(node.card.id));
    });
    byId("grid").classList.toggle("marking", this.marks.size > 0);
    showBulkActions();
  },

  /** In place of each card's caption, the first of each of two sets. */
  showCompared(sides) {
    for (const node of this.nodes) {
      node.querySelector(".compared")?.remove();
      if (!sides) continue;
      const firsts = sides.map((side) => ({ [node.card.id]: side[node.card.id]?.slice(0, 1) }));
      node.querySelector(".thumb").after(comparedCaptions(node.card.id, firsts));
    }
  },
};

byId("grid").onclick = (event) => {
  const at = grid.nodes.indexOf(event.target.closest(".card"));
  if (at < 0) return;
  // A click that the Enter key made has no `detail`, and always opens.
  if (!EDITABLE || details || !event.detail || !(event.target.matches(".tick") || event.shiftKey || grid.marks.size)) return grid.moveTo(at, { focus: false });
  event.preventDefault();
  grid.mark(at, event.shiftKey);
};
byId("grid").addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && grid.nodes[grid.at] !== target && grid.moveTo(grid.nodes.indexOf(target)));
