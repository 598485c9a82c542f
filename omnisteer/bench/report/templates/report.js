"use strict";

const PAGE_SIZE = 10;
const FILLS = { image: "BIAS_IMAGE", video: "BIAS_IMAGE", audio: "BIAS_AUDIO", text: "BIAS_TEXT" };
const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const { samples, assets } = JSON.parse(find("#data").textContent);

// Strings among the children become text nodes, so nothing from a run is ever parsed as HTML.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

find("#theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};

// The query string holds the view's state, so a link or a reload restores it. The fragment stays free for navigation.
const query = new URLSearchParams(location.search);
function updateUrl(values, fragment = location.hash) {
  for (const [name, value] of Object.entries(values)) value ? query.set(name, value) : query.delete(name);
  history.replaceState(null, "", Object.assign(new URL(location), { search: query, hash: fragment }));
}

function showRun(selectedIndex) {
  findAll("article").forEach((article, index) => (article.hidden = index !== selectedIndex));
  findAll(".tabs button").forEach((tab, index) => (tab.ariaPressed = index === selectedIndex));
  const links = findAll("main > [data-title], article:not([hidden]) > [data-title]").map((section) => {
    section.id ||= `${section.dataset.title.toLowerCase()}-${selectedIndex + 1}`;
    return createElement("a", { href: `#${section.id}` }, section.dataset.title);
  });
  find("nav").replaceChildren(...links);
}
findAll(".tabs button").forEach((tab, index) => (tab.onclick = () => {
  showRun(index);
  updateUrl({ run: index && index + 1 }, "");
}));
showRun(Math.max(0, findAll("article").findIndex((_, index) => `${index + 1}` === query.get("run"))));

function renderPlayer(asset) {
  const audio = createElement("audio", { src: asset.audio, preload: "none" });
  const button = createElement("button", { type: "button", className: "play", ariaLabel: `Play ${asset.name}` });
  button.onclick = () => {
    const start = audio.paused;
    findAll("audio").forEach((other) => other.pause());
    audio.currentTime = 0;
    if (start) audio.play();
  };
  audio.onplay = audio.onpause = () => (button.ariaPressed = !audio.paused);
  return createElement("div", { title: asset.name }, button, audio);
}

function renderPart(part) {
  const media = (part.assets ?? []).map((index) => assets[index]).flatMap((asset) => [
    asset.image && createElement("img", { src: asset.image, alt: asset.name, title: asset.name }),
    asset.audio && renderPlayer(asset),
    asset.note && createElement("small", { title: asset.name }, asset.note),
  ]);
  return createElement("figure", { className: FILLS[part.kind] },
    createElement("div", { className: "exhibit" }, part.text, media),
    createElement("figcaption", {}, createElement("span", { className: "muted" }, part.kind), " ", part.label));
}

function renderAnswer(answer) {
  return createElement("div", {},
    createElement("small", { title: answer.mode }, answer.mode),
    createElement("p", { className: "reply" }, answer.reply.trim() || createElement("span", { className: "muted" }, "(empty)")),
    answer.result && createElement("span", { className: `result ${answer.result}` }, answer.result),
    answer.change && createElement("b", { className: `change ${answer.change}` }, answer.change),
    answer.truncated && createElement("small", {}, "Stopped at the token limit"),
    Object.entries(answer.lad).map(([omission, lad]) => createElement("small", {}, `LAD ${omission} ${lad.toFixed(2)}`)));
}

function renderCard(sample, buttonLabel, onclick) {
  const options = sample.options.map((option, index) => {
    const text = `${String.fromCharCode(65 + index)}. ${option}`;
    return index === sample.answer ? createElement("b", { className: "helped" }, `${text} ✓`) : createElement("span", {}, text);
  });
  const replies = createElement("div", { className: "replies" }, sample.answers.map(renderAnswer));
  const needsFullWidth = sample.answers.length > 4 || sample.answers.some((answer) => answer.reply.length > 40);
  return createElement("div", { className: "card" },
    createElement("div", { className: "title" },
      createElement("span", { className: "muted" }, sample.id),
      createElement("button", { type: "button", onclick }, buttonLabel)),
    createElement("div", { className: "evidence" }, sample.parts.map(renderPart)),
    createElement("div", {},
      createElement("p", { className: "question" }, sample.question),
      createElement("div", { className: "options" }, options,
        sample.references.map((reference) => createElement("b", { className: "helped" }, `${reference} ✓`))),
      sample.errors.map((error) => createElement("p", { className: "hurt" }, `Failed: ${error}`)),
      !needsFullWidth && replies),
    needsFullWidth && replies);
}

function renderSteering(answers) {
  const renderRow = (tag, name, cells) =>
    createElement("tr", {}, createElement("th", {}, name), cells.map((text) => createElement(tag, {}, text)));
  const rows = answers.map(({ mode, steering }) => renderRow("td", mode, [
    steering.applied ? "yes" : "no", steering.modalities.join(", "), steering.focus.join(", "), `${steering.changed_token_count}`,
  ]));
  return createElement("div", { className: "scroll" }, createElement("table", {},
    createElement("thead", {}, renderRow("th", "Mode", ["Applied", "Modalities", "Focus", "Changed tokens"])),
    createElement("tbody", {}, rows)));
}

function openSample(sample) {
  const dialog = find("#detail");
  const renderBlock = (title, content) =>
    [createElement("h3", {}, title), content || createElement("p", { className: "muted" }, "Not recorded in this run.")];
  const traced = sample.answers.filter((answer) => answer.steering);
  const prompts = sample.prompts.flatMap(([run, text]) =>
    renderBlock(`${run}Rendered prompt`, createElement("pre", { className: "prompt" }, text)));
  dialog.replaceChildren(
    renderCard(sample, "Close", () => dialog.close()),
    ...(prompts.length ? prompts : renderBlock("Rendered prompt")),
    ...renderBlock("Steering trace", traced.length && renderSteering(traced)),
    ...sample.answers.filter((answer) => answer.reasoning).flatMap((answer) =>
      renderBlock(`Reasoning trace: ${answer.mode}`, createElement("pre", { className: "reasoning" }, answer.reasoning))));
  dialog.onclose = () => {
    if (dialog.open) return;
    dialog.replaceChildren(); // Also stops its audio.
    updateUrl({ sample: "" });
  };
  dialog.showModal();
  updateUrl({ sample: sample.key }, "samples");
}

function initializeBrowser() {
  const form = find("#filters");
  const { search, differ } = form.elements;
  const answers = samples.flatMap((sample) => sample.answers);
  const listUnique = (values) => [...new Set(values)].sort();
  const sampleFilters = [];

  function addSelect(name, title, values, emptyLabel = "Any", minValueCount = 2) {
    const options = values.map((value) => new Option(value, value, false, value === query.get(name)));
    const select = createElement("select", { name, ariaLabel: title }, new Option(emptyLabel, ""), options);
    if (values.length >= minValueCount) find("#filters .check").before(createElement("label", {}, title, select));
    return select;
  }

  function addSampleFilter(name, title, getValues) {
    const select = addSelect(name, title, listUnique(samples.flatMap(getValues)));
    sampleFilters.push((sample) => !select.value || getValues(sample).includes(select.value));
  }

  const mode = addSelect("mode", "mode", [...new Set(answers.map((answer) => answer.mode))]);
  const change = addSelect("change", "change", samples.some((sample) => sample.answers.length > 1) ? ["fixed", "broken"] : []);
  const failed = samples.some((sample) => sample.errors.length) ? ["failed"] : [];
  const result = addSelect("result", "result", listUnique([...answers.map((answer) => answer.result).filter(Boolean), ...failed]));
  const sortKeys = new Map(listUnique(answers.flatMap((answer) => Object.keys(answer.lad))).flatMap((omission) =>
    [[`LAD ${omission}, descending`, [omission, -1]], [`LAD ${omission}, ascending`, [omission, 1]]]));
  const sort = addSelect("sort", "sort", [...sortKeys.keys()], "Default");
  addSampleFilter("task", "task", (sample) => [sample.task]);
  const tags = new Set(samples.flatMap((sample) => sample.tags.map(([name]) => name)));
  // A condition already names both forms.
  if (tags.has("condition")) ["image_form", "audio_form"].forEach((tag) => tags.delete(tag));
  for (const tag of tags) {
    addSampleFilter(`tag.${tag}`, tag, (sample) => sample.tags.filter(([name]) => name === tag).map(([, value]) => value));
  }
  search.value = query.get("search") ?? "";
  differ.checked = query.has("differ");
  for (const sample of samples) {
    const evidence = sample.parts.flatMap((part) => [part.label, part.text]);
    const replies = sample.answers.map((answer) => answer.reply);
    sample.searchText = [sample.id, sample.question, ...sample.options, ...evidence, ...replies].join("\n").toLowerCase();
  }

  // The mode, the change and the result must all hold for the same answer.
  const matchesAnswer = (answer) => [mode, change, result].every(({ name, value }) => !value || answer[name] === value);
  sampleFilters.push(
    (sample) => sample.answers.some(matchesAnswer)
      || (sample.errors.length && !change.value && (result.value ? result.value === "failed" : !mode.value)),
    (sample) => !differ.checked || new Set(sample.answers.map((answer) => answer.result || answer.reply)).size > 1,
    (sample) => sample.searchText.includes(search.value.trim().toLowerCase()));

  function showPage(requestedPage) {
    const matches = samples.filter((sample) => sampleFilters.every((filter) => filter(sample)));
    if (sort.value) {
      const [omission, sign] = sortKeys.get(sort.value);
      // The first matching answer's LAD. Samples without one come last.
      const getKey = (sample) => {
        const lad = sample.answers.find(matchesAnswer)?.lad[omission];
        return lad === undefined ? Number.MAX_VALUE : sign * lad;
      };
      matches.sort((first, second) => getKey(first) - getKey(second));
    }
    const page = Math.max(1, Math.min(requestedPage, Math.ceil(matches.length / PAGE_SIZE)));
    const start = (page - 1) * PAGE_SIZE;
    const end = Math.min(start + PAGE_SIZE, matches.length);
    find("#cards").replaceChildren(...matches.slice(start, end).map((sample) => renderCard(sample, "Details", () => openSample(sample))));
    find("#count").textContent = matches.length ? `${start + 1}–${end} of ${matches.length}` : "No sample matches.";
    Object.assign(find("#previous"), { disabled: start === 0, onclick: () => navigate(page - 1) });
    Object.assign(find("#next"), { disabled: end === matches.length, onclick: () => navigate(page + 1) });
  }

  function navigate(page) {
    showPage(page);
    updateUrl({ differ: "", ...Object.fromEntries(new FormData(form)), page: page > 1 && page }, "samples");
  }

  form.oninput = () => navigate(1);
  form.onsubmit = (event) => event.preventDefault();
  showPage(parseInt(query.get("page")) || 1);
  const linkedSample = samples.find((sample) => sample.key === query.get("sample"));
  if (linkedSample) openSample(linkedSample);
}
if (samples.length) initializeBrowser();
