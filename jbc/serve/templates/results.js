// String children become text nodes, so a file name or class name is never parsed as markup.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function renderNote(text) {
  return createElement("p", {className: "note"}, text);
}

// Render `entries`, an array of [name, value] pairs.
function renderDescriptionList(entries) {
  const items = entries.flatMap(
    ([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement("dl", {}, ...items);
}

function renderCollapsedList(title, entries) {
  return createElement("details", {},
    createElement("summary", {}, title), renderDescriptionList(entries));
}

// Return the elements for `prediction`, the response to a request with `options`.
function renderPrediction(prediction, options) {
  const hashes = [["File", prediction.content_hash], ["Model", prediction.model_hash]];
  return [
    ...renderSubmittedOptions(options),
    ...prediction.results.map(result => renderResult(result, prediction)),
    renderCollapsedList("Hashes", hashes),
  ];
}

// The form keeps its values for the next file, which may be another patient's, so they are shown.
function renderSubmittedOptions(options) {
  const values = [...options]
    .filter(([name, value]) => value || name.startsWith("with."))
    .map(([name, value]) => `${name.replace(/^with\./, "")}: ${value || "unknown"}`);
  return values.length ? [renderNote(`Scored with ${values.join("; ")}.`)] : [];
}

function formatHeadline(result) {
  if (result.unfamiliar) return "Out-of-distribution";
  return result.refer ? "Referred for review" : result.predicted;
}

// Render `result`, which is one frame of `prediction`.
function renderResult(result, prediction) {
  const positiveClass = prediction.positive_class;
  const framePrefix = prediction.results.length > 1 ? `Frame ${result.frame}: ` : "";
  const section = createElement("section", {},
    createElement("h2", {}, framePrefix + formatHeadline(result)));
  // The scores and the heatmap are omitted, because they could be mistaken for a prediction.
  if (result.unfamiliar) {
    section.append(renderNote(
      "This image is out-of-distribution, so it has no predicted class and requires manual review."));
    return section;
  }
  if (result.damaged_tiles) {
    section.append(renderNote(
      `Damaged tiles were excluded (${result.damaged_tiles}). Copy or scan the slide again.`));
  } else if (result.refer) {
    section.append(renderNote("This prediction has low confidence, so the image requires manual review."));
  }
  section.append(renderDescriptionList(listScores(result, positiveClass)));
  if (result.threshold != null) section.append(renderScoreBar(result, positiveClass));
  if (result.heat_map) section.append(renderHeatmap(result));
  if (result.top_tiles_picture) section.append(renderTopTiles(result, positiveClass));
  if (result.top_slices) section.append(renderTopSlices(result, positiveClass));
  section.append(renderCollapsedList("Details", listDetails(result)));
  return section;
}

function listScores(result, positiveClass) {
  const scores = Object.entries(result.class_scores ?? {[positiveClass]: result.score});
  if ("score_benign_finding" in result) scores.push(["a benign finding", result.score_benign_finding]);
  return [
    [result.refer ? "Provisional class" : "Predicted class", result.predicted],
    ...scores.map(([name, score]) => [`Score for ${name}`, score.toFixed(3)]),
  ];
}

function listDetails(result) {
  const entries = [
    ["Log-odds", result.log_odds.toFixed(2)],
    ["Confidence", result.confidence.toFixed(2)],
  ];
  if (result.rule_robust != null) {
    entries.push(["Gate weight of the residual branch", result.rule_residual.toFixed(2)]);
    entries.push(["Gate weight of the robust branch", result.rule_robust.toFixed(2)]);
  }
  if (result.mpp != null) {
    const suffix = result.mpp_estimated ? " (estimated)" : "";
    entries.push(["Microns per pixel", result.mpp.toFixed(2) + suffix]);
  }
  return entries;
}

// Return a bar with the CSS `colourStops` and any `markers`, and a row of labels for its ends.
function renderColourBar(colourStops, leftLabel, rightLabel, ...markers) {
  const bar = createElement("div", {className: "bar"}, ...markers);
  bar.style.background = `linear-gradient(to right, ${colourStops})`;
  const labels = [leftLabel, rightLabel].map(text => createElement("span", {}, text));
  return [bar, createElement("div", {className: "bar-labels aside"}, ...labels)];
}

function renderScoreBar({score, threshold}, positiveClass) {
  const marker = createElement("span", {});
  marker.style.left = `${100 * score}%`;
  const thresholdOffset = `${100 * threshold}%`;
  return createElement("figure", {},
    ...renderColourBar(`#c5d6fa ${thresholdOffset}, #f5a89e ${thresholdOffset}`, "0", "1", marker),
    createElement("figcaption", {},
      `The marker shows the score. The threshold for ${positiveClass} is ${threshold.toFixed(3)}.`));
}

function renderHeatmap(result) {
  const [[leftClass, leftColour], [rightClass, rightColour]] = Object.entries(result.heat_colours);
  return createElement("figure", {},
    createElement("img", {src: result.heat_map, alt: "The heatmap, overlaid on the greyscale image"}),
    ...renderColourBar(`${leftColour}, #c8c8c8, ${rightColour}`, leftClass, rightClass),
    createElement("figcaption", {},
      "Each colour shows the attribution to its class. The colour scale is the same for all images."));
}

function renderTopTiles(result, positiveClass) {
  return createElement("figure", {},
    createElement("img",
      {src: result.top_tiles_picture, alt: "The top tiles, each with its rank and log-odds"}),
    createElement("figcaption", {},
      `The tiles with the highest log-odds for ${positiveClass}, out of ${result.tiles}.`));
}

function renderTopSlices(result, positiveClass) {
  return createElement("p", {},
    `Of ${result.slices} slices, those with the highest log-odds for ${positiveClass} are ` +
    `${result.top_slices.join(", ")}.`);
}
