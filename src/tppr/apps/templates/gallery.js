// Pictures with their labels, to look at and to correct.
//
// A `store` has `images` and `model`; `picture(image, { full, heat })`, an address; and
// `edit(pairs)`, which takes each image with its new labels, or with null to leave it as it was.
const labelsOf = (image) => image.edit ?? image.label;
const wording = (labels) => (labels ? labels.join("; ") || "None of the classes" : "No label");
const keyOf = (labels) => JSON.stringify(labels && labels.toSorted());
const fileOf = (image) => image.name.split(/[\\/]/).slice(-2).join("/");
const disagrees = (image) => Boolean(image.predicted) && keyOf(image.predicted) !== keyOf(labelsOf(image));
const classesIn = (store) =>
  [...new Set([...(store.model?.classes ?? []), ...store.images.flatMap((image) => labelsOf(image) ?? [])])].sort((a, b) => a.localeCompare(b));

function labelling(store, image, classes) {
  const choose = (labels) => store.edit([[image, labels]]), labels = labelsOf(image), ariaLabel = `Label of ${fileOf(image)}`;
  const named = () => askName("A new class", "Use it", []);
  if (store.several) {
    const toggle = (name) => (isOn) => choose([...(labels ?? []).filter((other) => other !== name), ...(isOn ? [name] : [])]);
    const add = async () => { const name = await named(); if (name) await toggle(name)(true); };
    return h("fieldset", { ariaLabel }, classes.map((name) => tick(name, labels?.includes(name) ?? false, toggle(name), { value: name })), button("New class…", add, "quiet"));
  }
  const isOne = labels?.length === 1, first = isOne ? [] : [new Option(wording(labels), "")];
  const choice = h("select", { ariaLabel }, first, classes.map((name, place) => new Option(name, place)), new Option("New class…", "new"));
  const before = (choice.value = isOne ? classes.indexOf(labels[0]) : "");
  choice.onchange = async () => {
    const name = choice.value === "new" ? await named() : classes[choice.value];
    if (name) await choose([name]);
    else choice.value = before;
  };
  return choice;
}

function opinion({ model }, image) {
  if (!image.predicted) return model ? h("small", {}, "Waiting for the model…") : [];
  const isStrange = image.familiarity !== null && image.familiarity < model.knownFrom, rejects = image.defect >= model.rejectsFrom;
  return [
    h(`span.${disagrees(image) && labelsOf(image) ? "warn" : ""}`, {}, `Model: ${wording(image.predicted)}`),
    h("small", {}, `score ${image.score.toFixed(2)}${isStrange ? ", but unfamiliar" : ""}`),
    image.defect !== null && h(`small.${rejects ? "bad" : "good"}`, {}, `${rejects ? "Reject" : "Pass"}: defect score ${image.defect.toFixed(2)}`),
  ];
}

function controls(store, image, classes) {
  const tags = [image.heldOut && "held out", image.taught && "taught", image.site];
  return [
    h("figcaption", { title: image.name },
      h("small.name", {}, fileOf(image)),
      image.edit && image.label && h("small", {}, `Was: ${wording(image.label)}`),
      store.isFixed?.(image) && h("b", {}, wording(image.label)),
      opinion(store, image),
      h("span.tags", {}, present(tags).map((tag) => h("small", {}, tag)))),
    !store.isFixed?.(image) && [
      labelling(store, image, classes),
      disagrees(image) && button("The model is right", () => store.edit([[image, image.predicted]])),
      image.edit && button("Take back", () => store.edit([[image, null]]), "quiet"),
    ],
  ];
}

// Fills `parent` anew, and keeps the keyboard's place in it.
function refill(parent, ...children) {
  const inputs = () => [...parent.querySelectorAll("button, select, input")], place = inputs().indexOf(document.activeElement);
  fill(parent, children);
  if (place >= 0) (inputs()[place] ?? inputs().at(-1))?.focus();
}

function viewer(store, ids, place) {
  const picture = h("img", { onerror: () => tell("That picture cannot be shown.") }), side = h("aside"), frame = h("div.frame", { tabIndex: 0 }, picture);
  let heat = false;
  function update() {
    const image = store.images.find(({ id }) => id === ids[place]);
    if (!image) return shown.close();
    const address = store.picture(image, { full: true, heat });
    if (picture.getAttribute("src") !== address) Object.assign(picture, { src: address, alt: fileOf(image) });
    refill(side, controls(store, image, classesIn(store)));
  }
  const step = (by) => { place = (place + by + ids.length) % ids.length; update(); };
  const shown = dialog("viewer",
    h("div.row", {},
      button("Previous", () => step(-1)), button("Next", () => step(1)),
      store.model?.heatMaps && tick("Heat map", heat, (isOn) => { heat = isOn; update(); }),
      tick("Actual size", false, (isOn) => frame.classList.toggle("actual", isOn)),
      button("Close", () => shown.close(), "last")),
    frame, side);
  shown.ariaLabel = "The picture, enlarged";
  shown.onkeydown = ({ key, target }) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (by && !target.matches("select, .actual")) step(by);
  };
  update();
  return { update: () => shown.open && update() };
}

// `more(ids)` gives further buttons for the chosen images.
function gallery(store, more = () => []) {
  const PAGE = 60, cards = h("div.cards"), bar = h("div.bar", { hidden: true }), chosen = new Set();
  const showMore = button("Show more", () => { const first = count; count += PAGE; update(); cards.children[first]?.querySelector("button").focus(); }, "more");
  const all = button("Select all", () => { ids.forEach((id) => chosen.add(id)); update(); }, "quiet");
  let ids = [], count = PAGE, drawn = new Map(), enlarged = null, last = 0;

  function card(image, classes, figure = h("figure")) {
    const onclick = ({ target, shiftKey }) => {
      const place = ids.indexOf(image.id), from = shiftKey ? last : place;
      ids.slice(Math.min(from, place), Math.max(from, place) + 1).forEach((id) => chosen[target.checked ? "add" : "delete"](id));
      last = place;
      update();
    };
    figure.picture ??= h("img", { src: store.picture(image, {}), alt: "", loading: "lazy" });
    figure.className = `${image.edit ? "changed" : ""} ${chosen.has(image.id) ? "chosen" : ""}`;
    refill(figure,
      button(figure.picture, () => (enlarged = viewer(store, ids, ids.indexOf(image.id))), "picture", { ariaLabel: `Enlarge ${fileOf(image)}` }),
      !store.isFixed?.(image) && h("input.choose", { type: "checkbox", checked: chosen.has(image.id), onclick, ariaLabel: `Select ${fileOf(image)}` }),
      controls(store, image, classes));
    return figure;
  }

  function actions(images, classes) {
    const edit = async (pairs) => { chosen.clear(); await store.edit(pairs); update(); };
    const relabel = (heading, change) => async () => {
      const name = await askName(`${heading} ${countOf(images.length, "image")}`, "Label", classes, "", "Choose a class, or type a new one.");
      if (name) await edit(images.map((image) => [image, change(labelsOf(image) ?? [], name)]));
    };
    const guessed = images.filter(disagrees);
    return [
      h("b", {}, `${images.length.toLocaleString("en")} selected`),
      button("Label as…", relabel("Label", (_, name) => [name]), "primary"),
      store.several && button("Add a label…", relabel("Add a label to", (labels, name) => [...new Set([...labels, name])])),
      guessed.length > 0 && button("Accept the guesses", () => edit(guessed.map((image) => [image, image.predicted]))),
      more(images),
      button("Clear", () => { chosen.clear(); update(); }, "quiet"),
    ];
  }

  // A card is drawn again only if it has changed, so the page stays still under the user's hand.
  function update() {
    const known = new Map(store.images.map((image) => [image.id, image])), classes = classesIn(store);
    ids = ids.filter((id) => known.has(id));
    const common = JSON.stringify([classes, store.several, store.model?.rejectsFrom]);
    drawn = new Map(ids.slice(0, count).map((id) => {
      const stamp = JSON.stringify([{ ...known.get(id), picture: 0, heat: 0 }, chosen.has(id)]) + common, was = drawn.get(id);
      return [id, was?.stamp === stamp ? was : { stamp, figure: card(known.get(id), classes, was?.figure) }];
    }));
    const figures = [...drawn.values()].map(({ figure }) => figure);
    [...cards.children].filter((figure) => !figures.includes(figure)).forEach((figure) => figure.remove());
    figures.forEach((figure, place) => cards.children[place] === figure || cards.insertBefore(figure, cards.children[place] ?? null));
    const images = ids.filter((id) => chosen.has(id)).map((id) => known.get(id)).filter((image) => !store.isFixed?.(image));
    refill(bar, images.length > 0 && actions(images, classes));
    [bar.hidden, showMore.hidden, all.hidden] = [!images.length, ids.length <= count, !ids.length];
    enlarged?.update();
  }

  function show(images, keepsPlace = false) {
    ids = images.map(({ id }) => id);
    if (!keepsPlace) { count = PAGE; chosen.clear(); }
    update();
  }

  return { element: h("div", {}, cards, showMore, bar), selectAll: all, show, update };
}

function grouped(images, key) {
  const groups = new Map();
  for (const image of images) (groups.get(key(image)) ?? groups.set(key(image), []).get(key(image))).push(image);
  return groups;
}
