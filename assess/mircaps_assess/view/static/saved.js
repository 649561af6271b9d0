
/** Images saved in this page. It answers as the server does (grid.py and words.py), for a sample. */
const dataset = (() => {
  const images = new Map(PAGE.entries.map((entry) => [entry.card.id, entry]));
  const BARS = 32;

  const wordsOf = (text) =>
    text
      .toLowerCase()
      .replaceAll("’", "'")
      .replace(/[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}]/gu, " $& ")
      .match(/[\p{L}\p{N}\p{M}]+(?:'[\p{L}\p{N}\p{M}]+)*/gu) ?? [];

  function spellings(word) {
    const regular = word.replace(/([^aeiou])y$/, "$1ie").replace(/([sxz]|[cs]h)$/, "$1e").concat("s").replace(/mans$/, "men");
    const plural = Object.hasOwn(PAGE.plurals, word) ? PAGE.plurals[word] : regular;
    const nouns = /^\p{L}{3,}$/u.test(word) ? [word, `${word}s`, plural] : [word];
    return [...new Set([...nouns, ...nouns.map((noun) => `${noun}'s`)])].sort();
  }

  const termsOf = (search, typing) =>
    [...search.matchAll(/["“”]([^"“”]*)["“”]?|([^\s"“”]+)/g)]
      .map(({ 0: all, 1: quoted, 2: bare, index }) => {
        const prefix = Boolean(bare) && typing && index + all.length === search.length;
        const words = wordsOf(quoted ?? bare).map((word, at, own) => (bare && !prefix && at === own.length - 1 ? spellings(word) : [word]));
        return { words, prefix };
      })
      .filter((term) => term.words.length);

  const hasTerm = (own, { words, prefix }) =>
    own.some((_, start) =>
      words.every((forms, at) => (prefix && at === words.length - 1 ? own[start + at]?.startsWith(forms[0]) : forms.includes(own[start + at]))),
    );

  // What is searched: each text with its words, and the id of what it describes.
  const searched = (id, texts) => texts.filter(Boolean).map((text) => ({ id, text, words: wordsOf(text) }));
  for (const entry of PAGE.entries) {
    const { image_id: id, captions, grounded, objects } = entry.details;
    const written = grounded.filter((each) => each.method !== "composed").map((each) => each.phrases.map((phrase) => phrase.text).join(""));
    for (const region of entry.regions) {
      const object = objects.find((each) => each.region_id === region.card.id);
      Object.assign(region, { details: entry.details, texts: searched(region.card.id, [...object.captions.map(({ text }) => text), object.description]) });
    }
    entry.texts = [...searched(id, [...captions.map(({ text }) => text), ...written]), ...entry.regions.flatMap((region) => region.texts)];
  }

  const imageOf = (id) => images.get(id) ?? images.get(id.replace(/#[0-9a-f]{16}$/, ""));

  function isNamed({ card, details: { image_id: id, file_name: name } }, text) {
    if (imageOf(text)) return card.id === text || id === text || card.id === imageOf(text).card.id;
    if (text.includes("/")) return id.startsWith(text);
    if (/^\d+$/.test(text)) return new RegExp(`/(.*\\D)?0*${text.replace(/^0+(?=.)/, "")}(\\D|$)`).test(id);
    return name === text || id.endsWith(`/${text}`);
  }

  function answer(query) {
    const regions = query.get("of") === "regions", entries = regions ? PAGE.entries.flatMap((entry) => entry.regions) : PAGE.entries;
    const { categories, scores } = PAGE.outlines[regions ? "regions" : "images"];
    const facets = Object.keys(PAGE.entries[0].facets), search = query.get("q") ?? "";
    let terms = imageOf(search.trim()) ? [] : termsOf(search, false);
    const last = terms.at(-1)?.words.at(-1), isWhole = (words) => words.some((word) => last.includes(word));
    if (last && query.has("typing") && !categories.map(wordsOf).some(isWhole) && !PAGE.entries.some(({ texts }) => texts.some(({ words }) => isWhole(words)))) {
      terms = termsOf(search, true);
    }
    const matches = (words) => terms.length > 0 && terms.every((term) => hasTerm(words, term));
    const hits = new Map(entries.map((entry) => [entry, entry.texts.filter(({ words }) => matches(words))]));
    const score = query.get("score") in scores ? query.get("score") : (Object.keys(scores)[0] ?? "");
    const scoreOf = (entry) => entry.scored[score]?.score ?? NaN, bounded = query.has("low") || query.has("high");
    const tests = {
      search: (entry) => !search.trim() || hits.get(entry).length || isNamed(entry, search.trim()) || entry.facets.category.map(wordsOf).some(matches),
      score: (entry) => !bounded || (scoreOf(entry) >= (query.get("low") ?? -Infinity) && scoreOf(entry) <= (query.get("high") ?? Infinity)),
    };
    for (const name of facets.filter((name) => query.has(name))) {
      tests[name] = (entry) => entry.facets[name].some((value) => query.has(name, value));
    }
    const chosen = (ignoring) => entries.filter((entry) => Object.entries(tests).every(([name, test]) => name === ignoring || test(entry)));

    const counts = {};
    for (const name of facets) {
      counts[name] = Object.create(null);
      for (const value of (name === "has" ? entries : PAGE.entries).flatMap((entry) => entry.facets[name])) counts[name][value] = 0;
      for (const value of chosen(name).flatMap((entry) => entry.facets[name])) counts[name][value] += 1;
    }
    const histogram = Array(score ? BARS : 0).fill(0);
    for (const value of chosen("score").map(scoreOf).filter(Number.isFinite)) {
      const [low, high] = scores[score].span;
      histogram[Math.min(BARS - 1, Math.floor(((value - low) / (high - low)) * BARS))] += 1;
    }
    const area = ({ card }) => (regions ? card.boxes[0][2] * card.boxes[0][3] : 0);
    const keys = {
      id: ({ card }) => card.image_id,
      objects: ({ details }) => -details.objects.length,
      lowest: (entry) => entry.scored[score]?.score ?? Infinity,
      highest: (entry) => -(entry.scored[score]?.score ?? -Infinity),
      smallest: area,
      largest: (entry) => -area(entry),
    };
    const key = keys[query.get("order")] ?? (() => 0), byScore = bounded || ["lowest", "highest"].includes(query.get("order"));
    const found = chosen().sort((one, other) => (key(one) > key(other)) - (key(one) < key(other)));
    const exact = imageOf(search.trim()) ? search.trim() : null;
    const cardOf = (entry) => {
      const scored = entry.scored[score], [hit] = hits.get(entry);
      if (exact && !regions && exact.startsWith(entry.card.id)) return { ...entry.card, opens: exact, score: null };
      const showsScored = byScore || (hit ? hits.get(entry).some(({ text }) => text === scored?.caption) : entry.card.caption === scored?.caption);
      return { ...entry.card, score: null, ...(scored && showsScored ? scored : hit && { caption: hit.text, opens: hit.id }) };
    };
    return { found, cardOf, all: entries.length, total: found.length, categories, scores, counts, score, histogram, terms, exact };
  }

  async function grid(query) {
    const { found, cardOf, ...rest } = answer(query), size = PAGE.pageSizes[query.get("of") === "regions" ? "regions" : "images"];
    const page = Math.max(1, Math.min(Number(query.get("page")) || 1, Math.ceil(found.length / size)));
    return { ...rest, page, version: "saved", sets: PAGE.sets, cards: found.slice((page - 1) * size, page * size).map(cardOf) };
  }

  return {
    grid,
    details: async (id) => imageOf(id)?.details ?? Promise.reject(Object.assign(new Error(`This sample does not hold ${id}.`), { status: 404 })),
    compared: async (_, sets) => sets.map((name) => PAGE.compared[name] ?? {}),
    commands: async () => ({ note: "Every mircaps command takes the saved file as --ids ids.txt." }),
    ids: async (query) => answer(query).found.map(({ card }) => card.id).sort(),
    pixels: ({ image_id: id, width, height }) => ({ url: images.get(id).url || "data:,", frame: [0, 0, width, height] }),
  };
})();
