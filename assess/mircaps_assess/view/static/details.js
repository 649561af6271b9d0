
/** The text, with what the search matched in <mark>. */
function marked(text, terms) {
  if (!terms.length) return [text];
  const letter = String.raw`[[\p{L}\p{N}\p{M}]--[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}]]`;
  const patterns = terms.map(({ words, whole }) => words.join(String.raw`[^\p{L}\p{N}]*`) + (whole ? `(?!${letter})` : `${letter}*`));
  const pieces = text.split(new RegExp(`(?<!${letter})(${patterns.join("|")})`, "iv"));
  return pieces.map((piece, at) => (at % 2 ? el("mark", {}, piece) : piece));
}

/** Hovering over the node, or giving it the focus, lights these objects. */
function linked(node, numbers) {
  node.dataset.objects = numbers.join(" ");
  node.tabIndex = 0;
  return coloured(node, numbers[0]);
}

const objectsOf = (node) => node?.closest?.("[data-objects]")?.dataset.objects.split(" ").map(Number) ?? [];

function captionList(captions, terms) {
  const line = ({ text, aspect, origin, note, score, clip }) =>
    el(
      "li", { title: [origin, note].filter(Boolean).join("\n") },
      aspect && el("small.aspect", {}, aspect),
      el("span", { dir: "auto" }, marked(text, terms)),
      score != null && el("small.score", { title: "Caption score" }, score.toFixed(2)),
      clip != null && el("small.score", { title: "CLIPScore" }, `CLIP ${clip.toFixed(1)}`),
    );
  return captions.length ? el("ul.captions", {}, captions.map(line)) : null;
}

function section(title, remark, ...content) {
  return el("section", {}, el("h3", {}, title, remark && el("span", {}, remark)), ...content);
}

function objectEntry(object, number, terms) {
  const [, , width, height] = object.bbox.map(Math.round);
  const described = object.description && !object.captions.some((caption) => caption.text === object.description);
  const facts = [`${width} × ${height}`, object.mask && "mask", object.origin === "model" && "model-labelled"];
  const entry = el(
    "div.entry", {},
    el("div", { title: object.region_id }, el("b", {}, object.category), el("small", {}, facts.filter(Boolean).join(" · "))),
    described && el("p", { dir: "auto" }, marked(object.description, terms)),
    captionList(object.captions, terms),
  );
  return linked(entry, [number]);
}

function textPanel(image, terms) {
  const phrase = ({ text, objects }) => (objects.length ? linked(el("span.phrase", {}, marked(text, terms)), objects) : el("span", {}, marked(text, terms)));
  const origins = [...new Set(image.captions.map((caption) => caption.origin))].filter(Boolean);
  const facts = {
    File: image.file_name,
    Size: `${image.width} × ${image.height}`,
    Domain: image.domain,
    Licence: image.license,
    Credit: image.attribution,
    Metadata: image.metadata !== "{}" && image.metadata,
  };
  const entries = image.objects.map((object, number) => objectEntry(object, number, terms));
  const hasText = (number) => image.objects[number].captions.length > 0 || Boolean(image.objects[number].description);
  const describedFirst = [...entries.keys()].sort((one, other) => hasText(other) - hasText(one));
  return el(
    "div.text", {},
    image.grounded.map(({ method, phrases }) => section("Grounded caption", method, el("p.grounded", { dir: "auto" }, phrases.map(phrase)))),
    section("Captions", origins.join(", "), captionList(image.captions, terms) ?? el("p.soft", {}, "None yet. mircaps caption writes them.")),
    entries.length > 0 && section("Objects", formatted(entries.length), describedFirst.map((number) => entries[number])),
    section("Image", "", el("dl", {}, Object.entries(facts).flatMap(([name, value]) => (value ? [el("dt", {}, name), el("dd", {}, value)] : [])))),
  );
}

/** Fills the details pane. Whatever is hovered lights its objects, and so everything else that is linked to them. */
function showDetails(image, terms) {
  const missing = () => stage.node.append(el("p.missing", {}, "This image's file cannot be shown. Run: mircaps verify"));
  const stage = new Stage(image, missing), text = textPanel(image, terms), pane = byId("image");
  let pinned = [];
  const light = (numbers, spotlight = true) => {
    stage.light(numbers, spotlight);
    for (const node of text.querySelectorAll("[data-objects]")) {
      node.classList.toggle("lit", objectsOf(node).some((number) => numbers.includes(number)));
    }
  };
  // A pointer that merely rests on the image must not dim it.
  const follow = ({ target }) => (objectsOf(target).length ? light(objectsOf(target), pinned.length > 0 || text.contains(target)) : light(pinned));
  pane.onpointerover = follow;
  text.addEventListener("focusin", follow);
  pane.onpointerleave = () => light(pinned);
  pane.onclick = ({ target }) => {
    pinned = String(pinned) === String(objectsOf(target)) ? [] : objectsOf(target);
    follow({ target });
    if (stage.node.contains(target)) text.querySelector(".entry.lit")?.scrollIntoView({ block: "nearest" });
  };
  pane.replaceChildren(stage.node, text);
  byId("heading").replaceChildren(
    el("b", {}, image.image_id),
    el("span.tag", {}, image.split),
    image.leaks ? el("span.tag.warm", {}, "has a near-duplicate in train") : "",
  );
  byId("masks").parentNode.hidden = !image.objects.some((object) => object.mask);
}
