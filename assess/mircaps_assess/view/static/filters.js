
const FACET_TITLES = { source: "Source", split: "Split", category: "Category", tag: "Tag", domain: "Domain", license: "Licence", has: "Has" };
const VALUES_SHOWN = 6, MOST_VALUES_SHOWN = 300;
const expanded = new Set();

function facetGroup(name, counts, query, change) {
  const chosen = query.getAll(name);
  const entries = [...Object.entries(counts), ...chosen.filter((value) => !Object.hasOwn(counts, value)).map((value) => [value, 0])];
  if (name === "category") entries.sort((one, other) => other[1] - one[1] || one[0].localeCompare(other[0]));
  const isLong = entries.length > (name === "source" || name === "has" ? 14 : VALUES_SHOWN + 1);
  const limit = isLong && !expanded.has(name) ? VALUES_SHOWN : MOST_VALUES_SHOWN;
  const option = ([value, count]) => {
    const toggle = ({ target }) => change({ [name]: target.checked ? [...chosen, value] : chosen.filter((other) => other !== value) });
    const box = el("input", { type: "checkbox", name, value, checked: chosen.includes(value), onchange: toggle });
    const label = name === "license" ? value.replace("LicenseRef-", "") : value;
    return el(count ? "label" : "label.none", { title: value }, box, el("span", {}, label), el("small", {}, formatted(count)));
  };
  const toggleRest = ({ target }) => {
    if (!expanded.delete(name)) expanded.add(name);
    const group = facetGroup(name, counts, query, change);
    target.parentNode.replaceWith(group);
    group.querySelector("button").focus({ preventScroll: true });
  };
  return el(
    "section", { hidden: !entries.length },
    el("h2", {}, FACET_TITLES[name]),
    entries.filter(([value], at) => at < limit || chosen.includes(value)).map(option),
    isLong && el("button.link", { onclick: toggleRest }, expanded.has(name) ? "Fewer" : `${entries.length - VALUES_SHOWN} more`),
  );
}

function setOptions(select, options, chosen) {
  select.replaceChildren(...options.map(([value, title]) => el("option", { value, selected: value === chosen }, title)));
}

function showScoreFilter({ scores, score, histogram }, query) {
  byId("score-filter").hidden = !score;
  for (const option of document.querySelectorAll("#order .scored")) option.hidden = !score;
  if (!score) return;
  setOptions(byId("score"), Object.entries(scores).map(([value, { title }]) => [value, title]), score);
  const [low, high] = scores[score].span, step = (high - low) / histogram.length;
  const bar = (count, at) => {
    const [from, to] = [low + at * step, low + (at + 1) * step];
    const node = el("i", { title: `${from.toFixed(2)} to ${to.toFixed(2)}: ${counted(count, noun())}` });
    node.style.height = count ? `${Math.max(5, (100 * count) / Math.max(...histogram))}%` : 0;
    node.classList.toggle("out", to < (query.get("low") ?? low) || from > (query.get("high") ?? high));
    return node;
  };
  byId("histogram").replaceChildren(...histogram.map(bar));
  for (const [name, end] of [["low", low], ["high", high]]) {
    byId(name).placeholder = end.toFixed(2);
    if (document.activeElement !== byId(name)) byId(name).value = query.get(name) ?? "";
  }
}

function showFilters(result, query, change) {
  const focused = document.activeElement;
  byId("facets").replaceChildren(...Object.entries(result.counts).map(([name, counts]) => facetGroup(name, counts, query, change)));
  [...byId("facets").querySelectorAll("input")].find((box) => box.name === focused.name && box.value === focused.value)?.focus();
  byId("indexing").hidden = !result.indexing;
  showScoreFilter(result, query);
}
