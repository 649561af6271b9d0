
const { items, questions } = PAGE;

let rater = null;
// For each item, true, false or null for each question.
let answers = [];
let item = 0, question = 0;
// Answers go to the server one after another, so that a correction never overtakes what it corrects.
let saving = Promise.resolve(), unsaved = 0, failed = false;
const undoable = [];

const imageUrl = (number) => `image?item=${items[number].key}`;
const isOpen = (number) => answers[number].includes(null);

function showOnly(id) {
  for (const name of ["welcome", "rating", "finished"]) byId(name).hidden = name !== id;
  byId("status").hidden = id === "welcome";
}

function showAnswers() {
  [...byId("questions").children].forEach((row, number) => {
    row.classList.toggle("current", number === question);
    row.querySelector(".yes").ariaPressed = answers[item][number] === true;
    row.querySelector(".no").ariaPressed = answers[item][number] === false;
  });
  if (innerWidth > 800) byId("questions").children[question].scrollIntoView({ block: "nearest" });
  const done = answers.filter((own) => !own.includes(null)).length;
  Object.assign(byId("progress"), { max: items.length, value: done });
  byId("done").textContent = `${formatted(done)} of ${formatted(items.length)} rated`;
  byId("saved").textContent = unsaved ? "Saving…" : byId("problem").hidden ? "All saved" : "";
}

function showItem(number, asked = Math.max(0, answers[number].indexOf(null))) {
  [item, question] = [number, asked];
  const image = el("img", { src: imageUrl(item), alt: "The image to rate", draggable: false, onclick: toggleZoom });
  image.onerror = () => image.replaceWith("This image cannot be shown, so it cannot be rated. Press → to skip it.");
  image.onpointermove = ({ x, y }) => {
    const frame = byId("stage").getBoundingClientRect();
    image.style.transformOrigin = `${((x - frame.x) / frame.width) * 100}% ${((y - frame.y) / frame.height) * 100}%`;
  };
  byId("stage").replaceChildren(image);
  byId("place").textContent = `Item ${formatted(item + 1)} · captions of this ${items[item].level === "image" ? "image" : "crop"}`;
  byId("captions").replaceChildren(...items[item].captions.map((caption) => el("li", { dir: "auto" }, caption)));
  if (item + 1 < items.length) new Image().src = imageUrl(item + 1);
  showOnly("rating");
  byId("rating").scrollTo(0, 0);
  showAnswers();
}

function toggleZoom() {
  byId("stage").querySelector("img")?.classList.toggle("zoomed");
}

function showNextOpen(from) {
  const next = [...items.keys()].map((step) => (from + step) % items.length).find(isOpen);
  if (next !== undefined) return showItem(next);
  showAnswers();
  saving.then(() => answers.some((own) => own.includes(null)) || showOnly("finished"));
}

/** Shows the answer at once. If it cannot be saved, it is taken off the page again, and the page goes back to it. */
function record(number, asked, answer) {
  const own = answers[number], before = own[asked];
  const given = { rater, item: items[number].key, question: asked + 1, answer };
  own[asked] = answer;
  unsaved += 1;
  saving = saving
    .then(() => request("answer", given))
    .then(() => failed || showProblem(""))
    .catch((error) => {
      own[asked] = answer === null ? before : null;
      if (!failed) showItem(number, asked);
      failed = true;
      showProblem(`Your answer was not saved. ${error.message}`);
    })
    .then(() => {
      unsaved -= 1;
      if (!unsaved) failed = false;
      showAnswers();
    });
}

function give(answer, asked = question) {
  // Nobody can judge an image that is not on the screen yet.
  if (!byId("stage").querySelector("img")?.naturalWidth) return;
  const wasOpen = isOpen(item);
  undoable.push([item, asked, answers[item][asked]]);
  record(item, asked, answer);
  if (wasOpen && !isOpen(item)) return showNextOpen(item);
  const open = answers[item].indexOf(null, asked);
  question = open >= 0 ? open : wasOpen ? answers[item].indexOf(null) : Math.min(asked + 1, questions.length - 1);
  showAnswers();
}

function undo() {
  if (!undoable.length) return;
  const [number, asked, before] = undoable.pop();
  record(number, asked, before);
  showItem(number, asked);
}

function moveQuestion(step) {
  question = Math.min(Math.max(question + step, 0), questions.length - 1);
  showAnswers();
}

async function start(name) {
  try {
    await saving;
    ({ rater, answers } = await request(`answers?${new URLSearchParams({ rater: name })}`));
  } catch (error) {
    showOnly("welcome");
    return showProblem(error.message);
  }
  showProblem("");
  sessionStorage.setItem(location.pathname, rater);
  byId("leave").textContent = `Rating as ${rater}`;
  undoable.length = 0;
  showNextOpen(0);
}

function welcome() {
  sessionStorage.removeItem(location.pathname);
  const names = new Set([...PAGE.raters, rater].filter(Boolean));
  byId("known").replaceChildren(...[...names].map((name) => el("button", { type: "button", onclick: () => start(name) }, name)));
  showOnly("welcome");
  byId("name").value = "";
  byId("name").focus();
}

const crops = items.filter((each) => each.level === "region").length;
document.title = "mircaps review";
byId("task").textContent =
  `You will see ${counted(items.length - crops, "image")} and ${counted(crops, "crop")}, ` +
  `and answer ${questions.length} yes-or-no questions about the captions of each.`;
byId("questions").append(
  ...questions.map(({ name, text }, number) => {
    const button = (label, answer) => el(`button.${label.toLowerCase()}`, { tabIndex: -1, onclick: () => give(answer, number) }, label);
    return el("li", {}, el("div", {}, el("b", {}, `${number + 1}. ${name}`), el("p", {}, text)), button("Yes", true), button("No", false));
  }),
);
// A clicked button would keep the focus, and the space bar would press it again.
byId("questions").onmousedown = (event) => event.preventDefault();
byId("welcome").onsubmit = (event) => {
  event.preventDefault();
  byId("name").blur();
  start(byId("name").value);
};
byId("leave").onclick = welcome;
byId("return").onclick = () => showItem(item);

const KEYS = {
  y: () => give(true),
  n: () => give(false),
  z: toggleZoom,
  backspace: undo,
  enter: () => showNextOpen(item + 1),
  arrowup: () => moveQuestion(-1),
  arrowdown: () => moveQuestion(1),
  arrowleft: () => item > 0 && showItem(item - 1),
  arrowright: () => item + 1 < items.length && showItem(item + 1),
};
onkeydown = (event) => {
  const key = event.key?.toLowerCase();
  const active = !byId("rating").hidden || (key === "backspace" && !byId("finished").hidden);
  if (!active || isNotOurs(event) || !KEYS[key] || (key === "enter" && event.target === byId("leave"))) return;
  event.preventDefault();
  // A key that is held down must not answer a run of questions.
  if (!event.repeat || key.startsWith("arrow")) KEYS[key]();
};
onbeforeunload = (event) => void (unsaved && event.preventDefault());

const returning = sessionStorage.getItem(location.pathname) ?? PAGE.rater;
if (returning) start(returning);
else welcome();
