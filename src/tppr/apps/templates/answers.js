// Photos in, answers out. `hasMaps` says whether the model has heat maps, and `send` makes a request.
function trying(hasMaps, send = request) {
  const cards = h("div.cards.large", { ariaLive: "polite" });
  let withMaps = true;
  const maps = tick("Show where the model saw it", withMaps, (checked) => (withMaps = checked));

  function verdict(answers) {
    const [{ label, score, known, labels, reject, defect_score: defect }] = answers;
    const scores = answers.map((found) => h("small", {}, `${found.label}: ${found.score.toFixed(2)}`));
    if (reject) {
      const named = labels ?? (score >= 0.5 && known !== false ? [label] : []);
      return [h("b.bad", {}, "Reject"), named.length > 0 && h("span", {}, `Nearest: ${named.join("; ")}`), h("small", {}, `defect score ${defect.toFixed(2)}`)];
    }
    if (reject === false) return [h("b.good", {}, "Pass"), h("small", {}, `defect score ${defect.toFixed(2)}`)];
    if (known === false) return [h("b.warn", {}, "Not recognised"), h("small", {}, "It is unlike all that the model was taught.")];
    if (labels) return [h("b", {}, labels.join("; ") || "None of the classes"), scores];
    return [h("b", {}, `${label}: ${score.toFixed(2)}`), scores.slice(1)];
  }

  async function answer({ file }) {
    const picture = h("img", { src: URL.createObjectURL(file), alt: "", onerror: () => (picture.hidden = true) });
    const caption = h("figcaption", {}, "Looking…"), body = new FormData();
    const figure = h("figure", {}, picture, h("small", {}, file.name), caption);
    cards.prepend(figure);
    body.append("file", file);
    try {
      const answers = await send(`predict?top=3&heat_maps=${withMaps && hasMaps()}`, { method: "POST", body });
      const [{ known, reject, heat_map: map }] = answers, isUnknown = known === false && reject === undefined;
      // A map of a class that the picture does not show would look like an answer.
      if (map && !isUnknown) Object.assign(picture, { src: map, hidden: false, alt: "Heat map" });
      figure.classList.toggle("unknown", isUnknown);
      fill(caption, verdict(answers));
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      fill(caption, h("span.bad", {}, error.message));
    }
  }

  const take = async (files) => { for (const file of files) await answer(file); };
  const zone = dropZone("Drop photos here", "They are answered, and not kept.", take, { id: "files" });
  return { element: h("div", {}, zone, maps, cards), update: () => (maps.hidden = !hasMaps()) };
}
