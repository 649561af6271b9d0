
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

/** An image with its boxes and masks. The wheel zooms, dragging moves, and a double click shows all of it again. */
class Stage {
  static MOST_LABELS = 40;

  constructor(image, onMissing) {
    const frame = [0, 0, image.width, image.height];
    const pixels = (small) =>
      svg("image", { href: dataset.imageUrl(image.image_id, small), width: image.width, height: image.height, preserveAspectRatio: "none" });
    const full = pixels(false);
    full.addEventListener("error", onMissing);
    this.frame = frame;
    this.objects = image.objects;
    this.paths = image.objects.map((object) => object.mask && maskPaths(object.mask));
    this.shapes = image.objects.map((object, number) => this.shape(object, number));
    this.labels = image.objects.map((object, number) => coloured(el("span.label", {}, object.category), number));
    this.holes = svg("g");
    const area = (number) => image.objects[number].bbox[2] * image.objects[number].bbox[3];
    this.largestFirst = [...image.objects.keys()].sort((one, other) => area(other) - area(one));
    this.canvas = svg(
      "svg", {},
      pixels(true), full,
      svg("mask", { id: "spotlight" }, rectangle(frame, { fill: "white" }), this.holes),
      rectangle(frame, { class: "shade", mask: "url(#spotlight)" }),
      this.largestFirst.map((number) => this.shapes[number]),
    );
    this.node = el("div.stage", {}, this.canvas, this.labels);
    this.node.classList.toggle("crowded", image.objects.length > Stage.MOST_LABELS);
    this.listen();
    this.show(frame);
    new ResizeObserver(() => this.placeLabels()).observe(this.node);
  }

  shape(object, number) {
    const paths = this.paths[number];
    const group = svg(
      "g", { class: paths ? "object masked" : "object", "data-objects": number },
      paths && [svg("path", { class: "area", d: paths.area }), svg("path", { class: "rim", d: paths.rim })],
      rectangle(object.bbox, { class: "box" }),
    );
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
    this.placeLabels();
  }

  placeLabels() {
    if (!this.node.isConnected) return;
    const toScreen = this.canvas.getScreenCTM(), origin = this.node.getBoundingClientRect();
    const HEIGHT = 18, widths = this.labels.map((label) => label.offsetWidth), shown = [];
    for (const number of this.largestFirst) {
      const [x, y] = this.objects[number].bbox, corner = new DOMPoint(x, y).matrixTransform(toScreen);
      const left = corner.x - origin.x - 1, right = left + widths[number];
      const top = corner.y - origin.y - (corner.y - origin.y < HEIGHT ? 0 : HEIGHT);
      // A label that would cover a larger object's is shown only while its own object is lit.
      const covers = shown.some((other) => left < other.right && other.left < right && Math.abs(top - other.top) < HEIGHT);
      if (!covers) shown.push({ left, right, top });
      this.labels[number].classList.toggle("covering", covers);
      this.labels[number].style.translate = `${left}px ${top}px`;
    }
  }

  listen() {
    const pointAt = (event) => new DOMPoint(event.x, event.y).matrixTransform(this.canvas.getScreenCTM().inverse());
    this.node.onwheel = (event) => {
      event.preventDefault();
      const [x, y, width, height] = this.view, at = pointAt(event);
      const factor = Math.max(Math.exp(event.deltaY / 400), this.frame[2] / 64 / width);
      if (width * factor >= this.frame[2]) return this.show(this.frame);
      this.show([at.x - (at.x - x) * factor, at.y - (at.y - y) * factor, width * factor, height * factor]);
    };
    let grabbed = null, dragged = false;
    this.node.onpointerdown = (event) => ([grabbed, dragged] = [pointAt(event), false]);
    this.node.onclick = (event) => void (dragged && event.stopPropagation());
    this.node.onpointermove = (event) => {
      if (!event.buttons || !grabbed || this.view === this.frame) return;
      const [x, y, width, height] = this.view, at = pointAt(event);
      dragged = true;
      this.show([x + grabbed.x - at.x, y + grabbed.y - at.y, width, height]);
    };
    this.node.ondblclick = () => this.show(this.frame);
  }
}
