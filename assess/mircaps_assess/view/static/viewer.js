
// All that the page shows follows from the address after `#`, so Back, reloading and bookmarks work.
const address = () => new URLSearchParams(location.hash.slice(1));
const FILTERS = [...Object.keys(FACET_TITLES), "q", "low", "high"];

let result = null, shownQuery = null, shownImage = null, latest = 0;

function go(changes, replace = false) {
  const next = address();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat().filter(Boolean)) next.append(name, value);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  return render();
}

const filter = (changes, replace) => go({ ...changes, page: null, id: null }, replace);

function cardOf(card) {
  const { image_id: id, width, height } = card;
  const link = address();
  link.set("id", id);
  const boxes = card.boxes.map((box) => coloured(rectangle(box), box[4]));
  const unreadable = ({ target }) => target.replaceWith(el("small", {}, "Cannot be shown"));
  const node = el(
    "a.card", { href: `#${link}`, title: id },
    el(
      "div.thumb", {},
      el("img", { loading: "lazy", alt: "", src: dataset.imageUrl(id, true), onerror: unreadable }),
      svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "xMidYMid slice" }, boxes),
      card.score != null && el("span.badge", { title: "Its lowest score" }, card.score.toFixed(2)),
    ),
    el("p", { dir: "auto" }, card.caption ? marked(card.caption, result.terms) : el("span.soft", {}, "No caption")),
    el("small", {}, `${id.split("/")[0]} · ${card.split} · ${counted(card.objects, "object")}`),
  );
  node.dataset.id = id;
  node.style.setProperty("--ratio", Math.min(2.4, Math.max(0.6, width / height)));
  return node;
}

function showGrid(query) {
  const pages = Math.max(1, Math.ceil(result.total / PAGE.pageSize));
  const all = counted(result.images, "image");
  byId("total").textContent = result.total === result.images ? all : `${formatted(result.total)} of ${all}`;
  byId("clear").hidden = !FILTERS.some((name) => query.has(name));
  if (document.activeElement !== byId("search")) byId("search").value = query.get("q") ?? "";
  byId("order").value = query.get("order") ?? "";
  byId("pager").hidden = pages === 1;
  Object.assign(byId("page"), { value: result.page, max: pages });
  byId("pages").textContent = `of ${formatted(pages)}`;
  byId("page-before").disabled = result.page === 1;
  byId("page-after").disabled = result.page === pages;
  byId("empty").hidden = result.total > 0;
  byId("grid").replaceChildren(...result.cards.map(cardOf));
  byId("grid").scrollTo(0, 0);
  showFilters(result, query, filter);
}

async function render() {
  const turn = ++latest, query = address(), id = query.get("id");
  query.delete("id");
  document.body.ariaBusy = "true";
  try {
    if (String(query) !== shownQuery) {
      const answer = await dataset.grid(query);
      if (turn !== latest) return;
      [result, shownQuery] = [answer, String(query)];
      showGrid(query);
    }
    const image = id && (await dataset.details(id));
    if (turn !== latest) return;
    document.body.classList.toggle("open", Boolean(id));
    if (image) showDetails(image, result.terms);
    else byId("image").replaceChildren();
    for (const card of byId("grid").children) {
      card.classList.toggle("current", card.dataset.id === id);
      if (card.dataset.id === (id ?? shownImage)) card.scrollIntoView({ block: "nearest", inline: "center" });
    }
    shownImage = id;
    showProblem("");
  } catch (error) {
    if (turn === latest) showProblem(error.message);
  }
  if (turn === latest) document.body.ariaBusy = "false";
}

/** Goes to the next image or page, or with -1 to the one before. */
async function step(direction) {
  const id = address().get("id"), page = result.page + direction;
  const neighbour = result.cards[result.cards.findIndex((card) => card.image_id === id) + direction];
  if (id && neighbour) return go({ id: neighbour.image_id }, true);
  if (page < 1 || (page - 1) * PAGE.pageSize >= result.total) return;
  await go({ page }, Boolean(id));
  if (id) await go({ id: result.cards.at(direction > 0 ? 0 : -1).image_id }, true);
}

document.title = `${PAGE.name} · mircaps view`;
const notice = PAGE.demo ? "model-labelled demo sample" : PAGE.entries && `a sample from ${counted(PAGE.images, "image")}`;
Object.assign(byId("notice"), { textContent: notice, hidden: !notice });

let typing;
const whenTyped = (name) => ({ target }) => {
  clearTimeout(typing);
  document.body.ariaBusy = "true";
  typing = setTimeout(() => filter({ [name]: target.value }, address().has(name)), 90);
};
byId("search").oninput = whenTyped("q");
byId("low").oninput = whenTyped("low");
byId("high").oninput = whenTyped("high");
byId("score").onchange = ({ target }) => filter({ score: target.value, low: null, high: null });
byId("order").onchange = ({ target }) => (target.blur(), filter({ order: target.value }));
byId("clear").onclick = () => filter(Object.fromEntries(FILTERS.map((name) => [name, null])));
byId("page").onchange = ({ target }) => go({ page: target.value, id: null });
byId("page-before").onclick = byId("before").onclick = () => step(-1);
byId("page-after").onclick = byId("after").onclick = () => step(1);
byId("close").onclick = () => go({ id: null });
byId("toggle-filters").onclick = () => document.body.classList.toggle("filtering");
for (const layer of ["boxes", "masks"]) {
  byId(layer).onchange = ({ target }) => document.body.classList.toggle(`no-${layer}`, !target.checked);
}

const KEYS = {
  ArrowLeft: () => step(-1),
  ArrowRight: () => step(1),
  Escape: () => address().has("id") && go({ id: null }),
  "/": () => byId("search").select(),
  b: () => byId("boxes").click(),
  m: () => byId("masks").click(),
};
onkeydown = (event) => {
  if (event.target === byId("search") && event.key === "Enter") event.target.blur();
  if (isNotOurs(event) || !result || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
};
onhashchange = render;
render();
