
/** Images saved in this page. It answers as the server does (grid.py and words.py), for a sample. */
const dataset = (() => {
  const entries = new Map(PAGE.entries.map((entry) => [entry.card.image_id, entry]));
  const facets = Object.keys(PAGE.entries[0].facets);
  const BARS = 32;

  const wordsOf = (text) =>
    text.toLowerCase().replace(/[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}]/gu, " $& ").match(/[\p{L}\p{N}\p{M}]+/gu) ?? [];

  const termsOf = (search) =>
    [...search.matchAll(/["“”]([^"“”]*)["“”]?|([^\s"“”]+)/g)]
      .map(([, quoted, bare]) => ({ words: wordsOf(quoted ?? bare), whole: !bare }))
      .filter((term) => term.words.length);

  function matchingCaption({ details }, terms) {
    const written = details.grounded.filter((each) => each.method !== "composed");
    const captions = [details, ...details.objects].flatMap((each) => each.captions.map((caption) => caption.text));
    captions.push(...details.objects.flatMap((object) => object.description ?? []));
    captions.push(...written.map((each) => each.phrases.map((phrase) => phrase.text).join("")));
    return captions.find((caption) => {
      const spaced = ` ${wordsOf(caption).join(" ")} `;
      return terms.length && terms.every((term) => spaced.includes(` ${term.words.join(" ")}${term.whole ? " " : ""}`));
    });
  }

  function isNamed({ details: { image_id: id, file_name: name } }, text) {
    if (!text.includes("/")) return name === text || id.endsWith(`/${text}`);
    return id.startsWith(text) || id === text.slice(0, text.lastIndexOf("#"));
  }

  function grid(query) {
    const search = (query.get("q") ?? "").trim();
    const terms = termsOf(search);
    const score = query.get("score") in PAGE.scores ? query.get("score") : (Object.keys(PAGE.scores)[0] ?? "");
    const scoreOf = (entry) => entry.scores[score] ?? NaN;
    const matches = new Map(PAGE.entries.map((entry) => [entry, search && matchingCaption(entry, terms)]));
    const tests = { search: (entry) => !search || matches.get(entry) || isNamed(entry, search) };
    for (const name of facets.filter((name) => query.has(name))) {
      tests[name] = (entry) => entry.facets[name].some((value) => query.has(name, value));
    }
    if (score && (query.has("low") || query.has("high"))) {
      tests.score = (entry) => scoreOf(entry) >= (query.get("low") ?? -Infinity) && scoreOf(entry) <= (query.get("high") ?? Infinity);
    }
    const chosen = (ignoring) =>
      PAGE.entries.filter((entry) => Object.entries(tests).every(([name, test]) => name === ignoring || test(entry)));

    const counts = {};
    for (const name of facets) {
      counts[name] = Object.create(null);
      for (const value of PAGE.entries.flatMap((entry) => entry.facets[name])) counts[name][value] = 0;
      for (const value of chosen(name).flatMap((entry) => entry.facets[name])) counts[name][value] += 1;
    }
    const histogram = Array(score ? BARS : 0).fill(0);
    for (const value of chosen("score").map(scoreOf).filter(Number.isFinite)) {
      const [low, high] = PAGE.scores[score].span;
      histogram[Math.min(BARS - 1, Math.floor(((value - low) / (high - low)) * BARS))] += 1;
    }
    const orders = {
      id: (one, other) => (one.card.image_id < other.card.image_id ? -1 : 1),
      objects: (one, other) => other.card.objects - one.card.objects,
      lowest: (one, other) => (one.scores[score] ?? Infinity) - (other.scores[score] ?? Infinity),
      highest: (one, other) => (other.scores[score] ?? -Infinity) - (one.scores[score] ?? -Infinity),
    };
    const found = chosen().sort(orders[query.get("order")] ?? (() => 0));
    const page = Math.max(1, Math.min(Number(query.get("page")) || 1, Math.ceil(found.length / PAGE.pageSize)));
    const cards = found
      .slice((page - 1) * PAGE.pageSize, page * PAGE.pageSize)
      .map((entry) => ({ ...entry.card, caption: matches.get(entry) || entry.card.caption, score: entry.scores[score] }));
    const { categories, scores } = PAGE;
    return { images: entries.size, total: found.length, categories, scores, page, counts, score, histogram, terms, cards };
  }

  return {
    grid: async (query) => grid(query),
    details: async (id) => entries.get(id)?.details ?? Promise.reject(new Error(`This sample does not hold ${id}.`)),
    imageUrl: (id) => entries.get(id).url || "data:,",
  };
})();
