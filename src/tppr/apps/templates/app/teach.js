// The two views of a model's images: those that wait to be taught, and all of them under review.
function imageActions(images) {
  const ids = idsOf(images), count = countOf(ids.length, "image"), areHeld = images.every((image) => image.heldOut);
  const remove = async () => {
    const text = "The app's copies go, with any corrections that wait. The model stays as it is.";
    if (await ask(`Remove ${count}?`, "Remove", text)) await post("remove", { ids });
  };
  const forget = async () => {
    const text = "The model will be as if it had never seen them. This cannot be undone.";
    if (await ask(`Forget ${count}?`, "Forget", text)) await post("forget", { ids });
  };
  return [
    !images.some((image) => image.taught) && button(areHeld ? "Use for teaching" : "Hold out for testing", () => post("hold-out", { ids, held_out: !areHeld })),
    button("Remove", remove), images.some((image) => image.taught) && button("Forget", forget),
  ];
}

// `choose` is told of each change. Without `classes`, the good one is typed.
function newModelChoices(choices, choose, classes) {
  const select = (key, options, read = String) => {
    const made = h("select", { onchange: () => choose({ [key]: read(made.value) }) }, options.map(([value, text]) => new Option(text, value)));
    return Object.assign(made, { value: choices[key], id: key });
  };
  const good = classes ? select("good", [["", "None"], ...classes.map((name) => [name, name])])
    : h("input", { value: choices.good, onchange: ({ target }) => choose({ good: target.value.trim() }) });
  return [
    field("Good class", good, "Anything unlike its images is then rejected."),
    field("Small defects", select("tiles", [[0, "Read the whole picture only"], ...[2, 4, 6, 8].map((n) => [n, `Also read ${n} tiles across`])], Number), "For large photos. Each tile takes as long as a photo."),
    field("Size", select("preset", [["default", "Usual"], ["fast", "Fast, for slow computers"], ["best", "Largest"]])),
    tick("An image may have several labels", choices.multi_label, (isOn) => choose({ multi_label: isOn })),
  ];
}

function teachView() {
  const STRIP = 8, pictures = gallery(store, imageActions), choose = (choices) => post("choices", choices);
  const waiting = () => store.images.filter((image) => !image.taught || image.edit);
  const toTeach = () => waiting().filter((image) => labelsOf(image) && !image.heldOut);
  const groups = () => [...grouped(waiting(), (image) => keyOf(labelsOf(image))).values()]
    .map((list) => [labelsOf(list[0])?.toSorted() ?? null, list]).sort(([a], [b]) => (a ? (b ? wording(a).localeCompare(wording(b)) : 1) : -1));
  let opened, showsOptions = false;

  const zone = dropZone("Drop photos, folders or a zip here", "A folder's name becomes its photos' class. Loose photos are labelled afterwards.",
    (files) => upload(files, "add"), { folders: true, id: "to-teach" });
  const open = (key) => { opened = key; pictures.show([]); view.update(); scrollTo(0, 0); };

  function lesson() {
    const { choices, usualSite } = store.state, images = toTeach(), classes = [...new Set(images.flatMap(labelsOf))].sort();
    const mixed = store.several ? 0 : images.filter((image) => labelsOf(image).length !== 1).length;
    const site = h("input", { value: choices.site || usualSite, maxLength: 64, onchange: () => choose({ site: site.value }) });
    const options = h("details", { open: showsOptions, ontoggle: () => (showsOptions = options.open) },
      h("summary", {}, store.model ? "Options" : "Options: a good class, small defects, several labels"),
      h("div.form", {}, !store.model && newModelChoices(choices, choose, classes), field("Site", site, "Where these images were taken.")));
    return h("section.panel", {},
      h("div.row", {}, button(`Teach ${countOf(images.length, "image")}`, () => post("teach"), "primary", { id: "teach", disabled: store.isBusy || !images.length || mixed > 0 }),
        h("span.soft", {}, `of ${countOf(classes.length, "class")}`),
        h("span.last", {}, tick("Keep the images here once they are taught", choices.keep, (keep) => choose({ keep }), { id: "keep" }))),
      mixed > 0 && h("p.warning", {}, `${countOf(mixed, "image")} came under several classes. Give each one label${store.model ? "" : ", or allow several under Options"}.`),
      !store.model && classes.length === 1 && !choices.good && h("p.warning", {}, "One class alone has nothing to be told from. Add another, or make it the good class under Options."),
      options);
  }

  function group([labels, list]) {
    const relabel = async () => {
      const name = await askName(`Label ${countOf(list.length, "image")}`, "Label", classesIn(store), labels?.[0]);
      if (name) await store.edit(list.map((image) => [image, [name]]));
    };
    const held = list.filter((image) => image.heldOut).length, isNew = store.model && labels?.some((name) => !store.model.classes.includes(name));
    return h("section.panel.group", {},
      h("div.row", {}, h("h3", {}, wording(labels)), isNew && h("span.tags", {}, h("small", {}, "new")), button(labels ? "Rename…" : "Label all…", relabel, "quiet.last")),
      button(list.slice(0, STRIP).map((image) => h("img", { src: store.picture(image, {}), alt: "", loading: "lazy" })), () => open(keyOf(labels)), "strip", { ariaLabel: `Open ${wording(labels)}` }),
      h("small", {}, countOf(list.length, "image") + (held ? `, ${held} held out` : "")));
  }

  const summary = following(() => [store.state.choices, store.isBusy, store.model?.version, opened, waiting().map((image) => [image.id, labelsOf(image), image.heldOut])], () => {
    if (opened !== undefined) return h("div.row.heading", {}, button("← All classes", () => open(undefined)), h("h2", {}, wording(JSON.parse(opened))), pictures.selectAll);
    if (waiting().length) return [toTeach().length ? lesson() : h("p.soft", {}, "Nothing is waiting to be taught. These are held out for testing, or need a label."), h("div.groups", {}, groups().map(group))];
    return store.model ? empty("Nothing is waiting", "Drop in new classes, or more photos of known ones. The model needs none of its old images.")
      : empty("Start a model", "Put a few dozen photos of each class into a folder of its name, and drop the folders in. Good parts alone are enough to find defects.");
  });
  const listed = { element: pictures.element, update() {
    const list = waiting().filter((image) => keyOf(labelsOf(image)) === opened);
    if (opened !== undefined && !list.length) return open(undefined);
    zone.hidden = opened !== undefined;
    zone.classList.toggle("slim", waiting().length > 0);
    pictures.show(list, true);
  } };
  const view = together(zone, summary, listed);
  return view;
}

function reviewView() {
  const review = reviewing(store, imageActions), edited = () => store.images.filter((image) => image.edit);
  const zone = dropZone("Drop photos, folders or a zip to review", "Taught or not, with labels or without.", (files) => upload(files, "add"), { folders: true, id: "to-review" });
  const head = following(() => [edited().length, store.isBusy, store.state.canUndo, store.state.unjudged > 0, store.images.filter((image) => !image.predicted).length, !store.images.length], () => {
    if (!store.images.length) return empty("No images are here", "Taught images are deleted unless you keep them. Drop some in, and the model points out which labels it doubts.");
    const unseen = store.images.filter((image) => !image.predicted).length;
    return h("div.row.heading", {},
      button(`Apply ${countOf(edited().length, "correction")}`, () => post("apply"), "primary", { id: "apply", disabled: store.isBusy || !edited().length }),
      store.state.canUndo && button("Undo the last corrections", () => post("undo"), "", { id: "undo", disabled: store.isBusy }),
      store.state.unjudged > 0 && h("span.soft", {}, unseen ? `The model has ${countOf(unseen, "image")} left to look at…` : "The model is making up its mind…"));
  });
  let wasSettled = false, isTouched = false;
  review.element.addEventListener("click", () => (isTouched = true));
  // Until the user has begun, the order follows the verdicts as they come.
  const pictures = { element: review.element, update() {
    const isSettled = !store.state.unjudged && !store.isBusy;
    review.element.hidden = !store.images.length;
    zone.classList.toggle("slim", store.images.length > 0);
    if (!isTouched && !(isSettled && wasSettled)) review.begin();
    else review.update();
    wasSettled = isSettled;
  } };
  return together(zone, head, pictures);
}
