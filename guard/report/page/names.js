// Layer names cut to a width, keeping what tells them apart.

const isNumber = (word) => /^\d+$/.test(word);

// "decoder.layers.23.self_attention.linear_qkv" becomes "23…linear_qkv", and then "23…qkv".
function shortNames(names, most) {
  const words = names.map((name) => name.split("."));
  const dropped = new Set();
  const spell = (parts) => {
    const kept = parts.map((word, index) => (index < parts.length - 1 && dropped.has(word) ? "…" : word));
    return kept.join(".").replace(/\.?…(\.…)*\.?/g, "…").replace(/^…/, "");
  };
  const distinct = (spelt) => new Set(spelt).size === new Set(names).size;
  const fits = (spelt) => spelt.every((name) => name.length <= most);
  const counts = new Map();
  for (const word of words.flatMap((parts) => [...new Set(parts.slice(0, -1))])) counts.set(word, (counts.get(word) ?? 0) + 1);
  // The commonest words say the least.
  const candidates = [...counts.keys()].filter((word) => !isNumber(word));
  candidates.sort((a, b) => counts.get(b) - counts.get(a) || b.length - a.length);
  let spelt = names;
  for (const word of candidates) {
    if (fits(spelt)) break;
    dropped.add(word);
    if (distinct(words.map(spell))) spelt = words.map(spell);
    else dropped.delete(word);
  }
  const unprefixed = spelt.map((name) => name.replace(/(?<=^|[.…])[a-z]+_(?=[^.…]+$)/i, ""));
  if (!fits(spelt) && distinct(unprefixed)) spelt = unprefixed;
  return spelt.map((name) => (name.length <= most ? name : `${name.slice(0, most >> 1)}…${name.slice(1 - ((most + 1) >> 1))}`));
}
