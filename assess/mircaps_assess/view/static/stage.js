
const colourOf = (number) => PAGE.palette[number % PAGE.palette.length];

function svg(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

function coloured(node, number) {
  node.style.setProperty("--colour", colourOf(number));
  return node;
}

const rectangle = ([x, y, width, height], more) => svg("rect", { x, y, width, height, ...more });

/** SVG paths of a mask's area and of its rim. `edges` are where it turns on and off, counting pixels by column. */
function maskPaths({ height, edges }) {
  const columns = new Map();
  for (let at = 0; at < edges.length; at += 2) {
    for (let x = Math.floor(edges[at] / height); x * height < edges[at + 1]; x++) {
      if (!columns.has(x)) columns.set(x, []);
      columns.get(x).push(Math.max(0, edges[at] - x * height), Math.min(height, edges[at + 1] - x * height));
    }
  }
  let area = "", rim = "";
  const upright = (x, ys) => {
    for (let at = 0; at < ys.length; at += 2) if (ys[at] !== ys[at + 1]) rim += `M${x} ${ys[at]}V${ys[at + 1]}`;
  };
  for (const [x, ys] of columns) {
    for (let at = 0; at < ys.length; at += 2) {
      area += `M${x} ${ys[at]}h1V${ys[at + 1]}h-1z`;
      rim += `M${x} ${ys[at]}h1M${x} ${ys[at + 1]}h1`;
    }
    // Sorted together and paired, two columns' ends give the runs where only one of them is on.
    upright(x, [...ys, ...(columns.get(x - 1) ?? [])].sort((one, other) => one - other));
    if (!columns.has(x + 1)) upright(x + 1, ys);
  }
  return { area, rim };
}

const clamped = (value, least, most) => Math.min(most, Math.max(least, value));

/** An image with its boxes and masks. It zooms, and has one frame with handles, for the box that is being changed. */
class Stage {
  static MOST_LABELS = 40;
  // Set by whoever edits: called with the frame's box when a drag ends, and with whether that drew a new one.
  onDragged = null;
  // Whether a drag draws even when it could move the zoomed image.
  drawing = false;

  constructor(image) {
    this.frame = [0, 0, image.width, image.height];
    const pixels = (size) =>
      svg("image", { href: dataset.pixels(image, size).url, width: image.width, height: image.height, preserveAspectRatio: "none" });
    const full = pixels("full");
    full.addEventListener("error", () => this.node.append(el("p.missing", {}, "This image's file cannot be shown. Run: mircaps verify")));
    [this.holes, this.shapeLayer, this.labelLayer, this.objects, this.labels] = [svg("g"), svg("g"), el("div"), [], []];
    this.canvas = svg(
      "svg", {},
      pixels("card"), full,
      svg("mask", { id: "spotlight" }, rectangle(this.frame, { fill: "white" }), this.holes),
      rectangle(this.frame, { class: "shade", mask: "url(#spotlight)" }),
      this.shapeLayer,
    );
    this.handles = el("div.frame", { hidden: true }, ["nw", "n", "ne", "e", "se", "s", "sw", "w"].map((sides) => el(`i.${sides}`)));
    this.node = el("div.stage", {}, this.canvas, this.labelLayer, this.handles);
    this.listen();
    this.show(this.frame);
    new ResizeObserver(() => this.place()).observe(this.node);
  }

  setObjects(objects) {
    this.objects = objects;
    this.paths = objects.map((object) => object.mask && maskPaths(object.mask));
    this.shapes = objects.map((object, number) => this.shape(object, number));
    this.labels = objects.map((object, number) => coloured(el("span.label", {}, object.category), number));
    const area = (number) => objects[number].bbox[2] * objects[number].bbox[3];
    this.largestFirst = [...objects.keys()].sort((one, other) => area(other) - area(one));
    this.shapeLayer.replaceChildren(...this.largestFirst.map((number) => this.shapes[number]));
    this.labelLayer.replaceChildren(...this.labels);
    this.node.classList.toggle("crowded", objects.length > Stage.MOST_LABELS);
    this.place();
  }

  shape(object, number) {
    const paths = this.paths[number];
    const group = svg(
      "g", { class: paths ? "object masked" : "object", "data-objects": number },
      paths && [svg("path", { class: "area", d: paths.area }), svg("path", { class: "rim", d: paths.rim })],
      rectangle(object.bbox, { class: "box" }),
    );
    group.classList.toggle("proposed", object.proposed);
    return coloured(group, number);
  }

  /** With `spotlight`, the rest of the image is dimmed. */
  light(numbers, spotlight) {
    this.node.classList.toggle("lighting", spotlight && numbers.length > 0);
    for (const nodes of [this.shapes, this.labels]) {
      nodes.forEach((node, number) => node.classList.toggle("lit", numbers.includes(number)));
    }
    const masks = byId("masks").checked;
    const hole = (number) =>
      masks && this.paths[number] ? svg("path", { d: this.paths[number].area }) : rectangle(this.objects[number].bbox);
    if (numbers.length) this.holes.replaceChildren(...numbers.map(hole));
  }

  show(view) {
    this.view = view;
    this.canvas.setAttribute("viewBox", view.join(" "));
    this.place();
  }

  /** A factor under 1 zooms in. The point stays where it is. */
  zoom(factor, at) {
    const [x, y, width, height] = this.view, [bx, by, bw, bh] = this.box ?? this.view;
    at ??= { x: bx + bw / 2, y: by + bh / 2 };
    factor = Math.max(factor, this.frame[2] / 64 / width);
    if (width * factor >= this.frame[2]) return this.show(this.frame);
    this.show([at.x - (at.x - x) * factor, at.y - (at.y - y) * factor, width * factor, height * factor]);
  }

  /** Fills half of the view with the box. */
  zoomTo([x, y, width, height]) {
    const [, , w, h] = this.frame, share = Math.max((2 * width) / w, (2 * height) / h, 1 / 32);
    this.show(share >= 1 ? this.frame : [x + (width - w * share) / 2, y + (height - h * share) / 2, w * share, h * share]);
  }

  /** Puts the frame with handles on a box, or with null takes it away. */
  setBox(box) {
    this.box = box;
    this.handles.hidden = !box;
    if (!box || !this.node.isConnected) return;
    const [from, to] = [this.onScreen(box[0], box[1]), this.onScreen(box[0] + box[2], box[1] + box[3])];
    Object.assign(this.handles.style, { translate: `${from.x}px ${from.y}px`, width: `${to.x - from.x}px`, height: `${to.y - from.y}px` });
  }

  /** The box with these sides moved, or with none all of it. It stays in the image, and at least a pixel wide. */
  moved([x, y, width, height], sides, dx, dy) {
    const along = (start, size, by, most, [first, last]) => {
      if (!sides) return [clamped(start + by, 0, most - size), size];
      if (!sides.includes(first) && !sides.includes(last)) return [start, size];
      const [still, loose] = sides.includes(first) ? [start + size, start] : [start, start + size];
      const to = clamped(loose + by, 0, most);
      return [Math.min(still, to, most - 1), Math.max(1, Math.abs(to - still))];
    };
    const [[left, w], [top, h]] = [along(x, width, dx, this.frame[2], "we"), along(y, height, dy, this.frame[3], "ns")];
    return [left, top, w, h].map((value) => Math.round(value * 100) / 100);
  }

  onScreen(x, y) {
    const point = new DOMPoint(x, y).matrixTransform(this.canvas.getScreenCTM()), origin = this.node.getBoundingClientRect();
    return { x: point.x - origin.x, y: point.y - origin.y };
  }

  place() {
    if (!this.node.isConnected || !this.objects.length) return this.setBox(this.box);
    const HEIGHT = 18, widths = this.labels.map((label) => label.offsetWidth), shown = [];
    const corners = this.objects.map(({ bbox }) => this.onScreen(bbox[0], bbox[1]));
    for (const number of this.largestFirst) {
      const { x, y } = corners[number], left = x - 1, right = left + widths[number], top = y < HEIGHT ? y : y - HEIGHT;
      // A label that would cover a larger object's is shown only while its own object is lit.
      const covers = shown.some((other) => left < other.right && other.left < right && Math.abs(top - other.top) < HEIGHT);
      if (!covers) shown.push({ left, right, top });
      this.labels[number].classList.toggle("covering", covers);
      this.labels[number].style.translate = `${left}px ${top}px`;
    }
    this.setBox(this.box);
  }

  listen() {
    const pointAt = (event) => new DOMPoint(event.x, event.y).matrixTransform(this.canvas.getScreenCTM().inverse());
    this.node.onwheel = (event) => {
      event.preventDefault();
      this.zoom(Math.exp(event.deltaY / 400), pointAt(event));
    };
    let start = null, dragged = false;
    this.node.onpointerdown = (event) => {
      this.node.setPointerCapture(event.pointerId);
      const at = pointAt(event), onFrame = !this.drawing && this.handles.contains(event.target);
      const draws = !onFrame && this.onDragged && (this.drawing || this.view === this.frame);
      const corner = [clamped(at.x, 0, this.frame[2]), clamped(at.y, 0, this.frame[3])];
      const [box, sides] = draws ? [[...corner, 0, 0], "se"] : [onFrame && this.box, event.target === this.handles ? "" : event.target.className];
      [start, dragged] = [event.button === 0 && { event, box, sides, draws, at: draws ? { x: corner[0], y: corner[1] } : at }, false];
    };
    this.node.onpointermove = (event) => {
      // A hand that trembles during a click changes nothing.
      if (!event.buttons || !start || (!dragged && Math.hypot(event.x - start.event.x, event.y - start.event.y) < 4)) return;
      const [x, y, width, height] = this.view, at = pointAt(event), [dx, dy] = [at.x - start.at.x, at.y - start.at.y];
      [dragged, this.dragging] = [true, true];
      if (start.box) this.setBox(this.moved(start.box, start.sides, dx, dy));
      else if (this.view !== this.frame) this.show([x - dx, y - dy, width, height]);
    };
    this.node.onpointerup = this.node.onpointercancel = ({ type }) => {
      this.dragging = false;
      if (dragged && start?.box && type === "pointerup") this.onDragged(this.box, start.draws);
      start = null;
    };
    this.node.onclick = (event) => void (dragged && event.stopPropagation());
    this.node.ondblclick = () => this.show(this.frame);
  }

  /** What lies under a click, also where the frame covers it. */
  shapeAt({ x, y }) {
    return document.elementsFromPoint(x, y).find((node) => this.shapeLayer.contains(node));
  }
}
