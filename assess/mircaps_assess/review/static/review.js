
const { questions, choices } = PAGE;
const PAIRWISE = choices.length > 2;
// The second half of a double press arrives sooner than anyone can judge a new image.
const LOOK_FIRST_MS = 350;
const SLOW_MS = 1000, POLL_MS = 1500;

// Each item has its `key`, `level`, `sides` (lists of captions) and `answers`, with null for an open question.
// An answer that was not given in this `visit` is only "earlier", since anyone can type any name.
let rater = null, visit = null, version = null, items = [];
let item = 0, question = 0, shownSince = Infinity;
// Answers that the server has not confirmed. They go one after another, so that a correction never overtakes.
const unsaved = [];
let undoable = [], sent = 0, slow = false;
// Whether the page must ask the server what is really stored, and what it has to say meanwhile.
let doubtful = false, mayYetCount = false, lostAnswer = "", serverFault = "";
const pageName = Math.random().toString(36).slice(2);

const imageUrl = (number) => `image?item=${items[number].key}&v=${items[number].image}`;
const isOpen = (number) => items[number].answers.includes(null);
const placeOf = (key) => items.findIndex((each) => each.key === key);
const say = (message) => Object.assign(byId("notice"), { textContent: message, hidden: !message });

function showOnly(id) {
  for (const name of ["welcome", "rating", "finished", "empty"]) byId(name).hidden = name !== id;
  byId("status").hidden = id === "welcome";
}

function showStatus() {
  const done = items.filter((each) => !each.answers.includes(null)).length;
  Object.assign(byId("progress"), { max: items.length || 1, value: done });
  byId("done").textContent = `${formatted(done)} of ${formatted(items.length)} rated`;
  const waiting = slow ? "Your last answer is not saved yet: the mircaps command is slow to answer. Please wait." : "";
  showProblem(waiting || [lostAnswer, !lostAnswer.includes(serverFault) && serverFault].filter(Boolean).join(" "));
  byId("saved").textContent = unsaved.length ? "Saving…" : byId("problem").hidden ? "All saved" : "";
  if (!items[item]) return;
  [...byId("questions").children].forEach((row, number) => {
    const answer = items[item].answers[number];
    row.classList.toggle("current", number === question);
    row.dataset.answer = answer;
    row.querySelector(".earlier").hidden = answer !== "earlier";
    row.querySelectorAll(".choice").forEach((button, at) => (button.ariaPressed = answer === choices[at][2]));
  });
  byId("questions").children[question].scrollIntoView({ block: "nearest" });
  sessionStorage.setItem(location.pathname, JSON.stringify({ rater, visit, key: items[item].key, question }));
}

function showImage() {
  shownSince = Infinity;
  const image = el("img", { src: imageUrl(item), alt: "The image to rate", draggable: false, onclick: toggleZoom });
  image.onload = () => image.isConnected && (shownSince = performance.now());
  image.onerror = async () => {
    // Only the server can say whether the fault is the image's.
    const error = await request(image.src).catch((error) => error);
    const message = error.unanswered ? "Waiting for the mircaps command." : `${error.message} Press → to skip it.`;
    if (error.status || error.unanswered) image.replaceWith(el("p", {}, message));
    else setTimeout(() => image.isConnected && showImage(), POLL_MS);
    if (error.unanswered) noteFault(error);
  };
  image.onpointermove = ({ x, y }) => {
    const frame = byId("stage").getBoundingClientRect();
    image.style.transformOrigin = `${((x - frame.x) / frame.width) * 100}% ${((y - frame.y) / frame.height) * 100}%`;
  };
  byId("stage").replaceChildren(image);
}

function showItem(number, asked = Math.max(0, items[number].answers.indexOf(null))) {
  [item, question] = [number, asked];
  const { level, sides } = items[item], image = byId("stage").querySelector("img");
  if (image?.getAttribute("src") !== imageUrl(item)) showImage();
  byId("place").textContent = `Item ${formatted(item + 1)} · captions of this ${level === "image" ? "image" : "crop"}`;
  const list = (captions, at) =>
    el("div", {}, PAIRWISE && el("h3", {}, at ? "Right" : "Left"), el("ol", {}, captions.map((text) => el("li", { dir: "auto" }, text))));
  byId("captions").replaceChildren(...sides.map(list));
  if (item + 1 < items.length) new Image().src = imageUrl(item + 1);
  showOnly("rating");
  showStatus();
  fitCaptions();
}

/** Captions that do not fit get smaller type, and then more of the image's room. Past that they scroll. */
function fitCaptions() {
  const pane = byId("read");
  for (const fit of ["roomy", "tight", "tighter"]) {
    byId("subject").dataset.fit = fit;
    if (pane.scrollHeight <= pane.clientHeight + 1) break;
  }
  pane.scrollTo(0, 0);
  byId("place").classList.toggle("more", pane.scrollHeight > pane.clientHeight + 1);
}

function toggleZoom() {
  byId("stage").querySelector("img")?.classList.toggle("zoomed");
}

function showNextOpen(from) {
  const next = [...items.keys()].map((step) => (from + step) % items.length).find(isOpen);
  if (next !== undefined) return showItem(next);
  if (!unsaved.length) showOnly(items.length ? "finished" : "empty");
  showStatus();
}

function noteFault(error) {
  [doubtful, serverFault] = [true, error.message];
  showStatus();
}

/** Shows the change at once, and saves it. `then` runs once it is on the disk. */
function record(number, asked, answer, history, then) {
  const own = items[number];
  unsaved.push({ own, asked, answer, before: own.answers[asked], history: undoable, then });
  [own.answers[asked], undoable] = [answer, history];
  if (unsaved.length === 1) save();
}

async function save() {
  const { own, asked, answer, then } = unsaved[0];
  const timer = setTimeout(() => ((slow = true), showStatus()), SLOW_MS);
  const given = { rater, visit, item: own.key, question: asked + 1, answer, sent: [pageName, ++sent] };
  const error = await request("answer", given, 4).then(() => null, (error) => error);
  clearTimeout(timer);
  slow = false;
  if (error) {
    // The page goes back to how it was before this change, and so does what Backspace will take back.
    const lost = unsaved.splice(0).reverse();
    for (const each of lost) [each.own.answers[each.asked], undoable] = [each.before, each.history];
    const what = lost.length > 1 ? `Your last ${lost.length} changes were` : answer === null ? "Your undo was" : "Your answer was";
    [lostAnswer, doubtful, mayYetCount] = [`${what} not saved. ${error.message}`, true, Boolean(error.unanswered)];
    showItem(placeOf(own.key), asked);
    if (!error.unanswered) follow();
    return;
  }
  unsaved.shift();
  lostAnswer = serverFault = "";
  if (unsaved.length) save();
  else then?.();
  showStatus();
}

function give(answer, asked = question) {
  if (slow || unsaved.at(-1)?.then || performance.now() - shownSince < LOOK_FIRST_MS) return;
  const number = item, { key, answers } = items[item], wasOpen = isOpen(item);
  const completes = wasOpen && answers.every((each, at) => at === asked || each !== null);
  // The next item waits until this one is on the disk, so a server that hangs can never swallow a run of answers.
  const moveOn = completes ? () => item === number && showNextOpen(number) : undefined;
  say("");
  record(item, asked, answer, [...undoable, [key, asked, answers[asked]]], moveOn);
  const open = answers.indexOf(null, asked);
  question = completes ? asked : open >= 0 ? open : wasOpen ? answers.indexOf(null) : Math.min(asked + 1, questions.length - 1);
  showStatus();
}

function undo() {
  if (slow || !undoable.length) return;
  const [key, asked, before] = undoable.at(-1);
  record(placeOf(key), asked, before, undoable.slice(0, -1));
  showItem(placeOf(key), asked);
}

function moveQuestion(number) {
  question = Math.min(Math.max(number, 0), questions.length - 1);
  showStatus();
  fitCaptions();
}

const sessionOf = (name) => request(`session?${new URLSearchParams({ rater: name, visit })}`, null, 20);

/** Takes over changes to the dataset and the sample, and after a fault whatever the server really has. */
async function follow() {
  const before = sent, name = rater, idle = () => !unsaved.length && sent === before && rater === name;
  if (!rater || !idle()) return;
  let session;
  try {
    if ((await request("version", null, 4)) === version && !doubtful) return;
    session = await sessionOf(name);
  } catch (error) {
    return idle() && noteFault(error);
  }
  if (!idle()) return;
  const current = items[item], changed = session.version !== version;
  ({ version, items } = session);
  if (lostAnswer && mayYetCount) {
    lostAnswer = "";
    say("The mircaps command answers again. The page shows what is saved: please check your last answer.");
  }
  [doubtful, serverFault] = [false, ""];
  undoable = undoable.filter(([key]) => placeOf(key) >= 0);
  const same = placeOf(current?.key), reworded = items.findIndex((each) => each.image === current?.image);
  if (same >= 0 && !byId("rating").hidden) return showItem(same, question);
  if (same < 0) byId("stage").replaceChildren();
  if (changed) say(reworded >= 0 && same < 0 ? "The captions of this item have changed. Please rate it again." : "The study has changed.");
  item = Math.max(0, same >= 0 ? same : reworded >= 0 ? reworded : Math.min(item, items.length - 1));
  showNextOpen(item);
}

async function start(name, place) {
  if (unsaved.length) return;
  let latest;
  visit = place?.visit ?? crypto.randomUUID();
  try {
    ({ rater, version, items, latest } = await sessionOf(name));
  } catch (error) {
    showOnly("welcome");
    return showProblem(error.message);
  }
  [undoable, lostAnswer, serverFault, item] = [[], "", "", 0];
  byId("leave").textContent = `Rating as ${rater}`;
  byId("results").href = `results?${new URLSearchParams({ rater, visit })}`;
  if (placeOf(place?.key) >= 0 && items.some((_, number) => isOpen(number))) showItem(placeOf(place.key), place.question);
  else showNextOpen(Math.max(0, placeOf(latest)));
}

function welcome() {
  if (unsaved.length) return;
  sessionStorage.removeItem(location.pathname);
  const names = new Set([...PAGE.raters, rater].filter(Boolean));
  [rater, items] = [null, []];
  byId("known").replaceChildren(...[...names].map((name) => el("button", { type: "button", onclick: () => start(name) }, name)));
  showOnly("welcome");
  byId("name").value = "";
  byId("name").focus();
}

const ACTIONS = {
  ...Object.fromEntries(choices.map(([, key, answer]) => [key, () => give(answer)])),
  z: toggleZoom,
  backspace: undo,
  enter: () => showNextOpen(item + 1),
  arrowup: () => moveQuestion(question - 1),
  arrowdown: () => moveQuestion(question + 1),
  arrowleft: () => item > 0 && showItem(item - 1),
  arrowright: () => item + 1 < items.length && showItem(item + 1),
};
/** A double click counts once. */
const once = (action) => (event) => event.detail < 2 && action();

document.title = "mircaps review";
document.body.classList.toggle("pairwise", PAIRWISE);
byId("task").textContent =
  `You will see ${counted(PAGE.images, "image")} and ${counted(PAGE.crops, "crop")}, and ` +
  (PAIRWISE ? "choose the better of two descriptions of each. Their sides are shuffled." : `answer ${questions.length} yes-or-no questions about the captions of each.`);
byId("questions").append(
  ...questions.map(({ name, text }, number) => {
    const button = ([label, , answer]) => el(`button.choice.${label.toLowerCase()}`, { tabIndex: -1, onclick: once(() => give(answer, number)) }, label);
    const words = el("div", {}, el("b", {}, PAIRWISE ? name : `${number + 1}. ${name}`), el("small.earlier.soft", { title: "Answered in an earlier sitting" }, " ✓ earlier"), el("p", {}, text));
    return el("li", {}, el("button.number", { tabIndex: -1, title: name, onclick: () => moveQuestion(number) }, `${number + 1}`), words, choices.map(button));
  }),
);
byId("answering").prepend(...choices.flatMap(([, key]) => [el("kbd", {}, key.toUpperCase()), " "]));
for (const button of document.querySelectorAll("[data-key]")) button.onclick = once(ACTIONS[button.dataset.key]);
// A clicked button would keep the focus, and the space bar would press it again.
byId("asking").onmousedown = (event) => event.preventDefault();
byId("welcome").onsubmit = (event) => {
  event.preventDefault();
  byId("name").blur();
  start(byId("name").value);
};
byId("leave").onclick = welcome;
byId("return").onclick = () => showItem(item);

onkeydown = (event) => {
  const key = event.key?.toLowerCase();
  const active = !byId("rating").hidden || (key === "backspace" && !byId("finished").hidden);
  if (!active || isNotOurs(event) || !ACTIONS[key] || (key === "enter" && event.target === byId("leave"))) return;
  event.preventDefault();
  // A key that stays down must not answer a run of questions.
  if (!event.repeat || key.startsWith("arrow")) ACTIONS[key]();
};
new ResizeObserver(fitCaptions).observe(byId("rating"));
onbeforeunload = (event) => void (unsaved.length && event.preventDefault());

(async () => {
  const place = JSON.parse(sessionStorage.getItem(location.pathname));
  if (place?.rater ?? PAGE.rater) await start(place?.rater ?? PAGE.rater, place);
  else welcome();
  for (;;) {
    await new Promise((wake) => setTimeout(wake, POLL_MS));
    await follow();
  }
})();
