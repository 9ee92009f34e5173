let requestController = new AbortController();
let selectedFile;

// Abort any pending request, so that its result is never shown under a later file's name. Clear
// the output, show `errorMessage`, and return the abort signal for the next request.
function resetOutput(errorMessage = "") {
  requestController.abort();
  requestController = new AbortController();
  getElement("results").replaceChildren();
  getElement("status").textContent = "";
  getElement("error").textContent = errorMessage;
  return requestController.signal;
}

// Return the reason why `file` cannot be uploaded, or "" if it can.
function validateFile(file) {
  if (!file) return "Choose a file.";
  if (!file.size) return `${file.name} is empty. Save or copy it again.`;
  if (file.size > MAX_BYTES) return `${file.name} exceeds the limit of ${MAX_BYTES / 2 ** 20} MiB.`;
  return "";
}

async function requestPrediction(file, options, signal) {
  const response = await sendRequest(`predict?${options}`, {method: "POST", body: file, signal});
  if (response.status === 401) throw new Error("The token is invalid.");
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server failed with status ${response.status}.`);
}

// Upload `file` with the form's options, and show the prediction or the error.
async function scoreFile(file) {
  selectedFile = file;
  const validationError = validateFile(file);
  const signal = resetOutput(validationError);
  if (validationError) return;
  getElement("status").textContent = `Selected ${file.name}.`;
  if (!getElement("form").reportValidity()) return;
  getElement("status").textContent = `Scoring ${file.name}…`;
  try {
    const options = new URLSearchParams(new FormData(getElement("form")));
    const prediction = await requestPrediction(file, options, signal);
    const {results} = prediction;
    getElement("results").replaceChildren(...renderPrediction(prediction, options));
    const summary = results.length > 1 ? `${results.length} frames` : formatHeadline(results[0]);
    getElement("status").textContent = `Scored ${file.name}: ${summary}.`;
  } catch (error) {
    if (!signal.aborted) resetOutput(`${file.name}: ${error.message}`);
  }
}

// The server renders the model's description and covariates only for an authorised request.
getElement("token")?.addEventListener("change", async () => {
  const response = await sendRequest(".");
  const page = createElement("template", {innerHTML: await response.text()});
  for (const id of ["columns", "about"]) getElement(id).replaceWith(page.content.getElementById(id));
});

getElement("file").addEventListener("change", ({target}) => {
  const [file] = target.files;
  // Clear the input, so that selecting the same file again fires another change event.
  target.value = "";
  if (file) scoreFile(file);
});

getElement("form").addEventListener("submit", event => {
  event.preventDefault();
  scoreFile(selectedFile);
});

// Browsers expose a dragged image as a file, so dragging the heatmap would upload it.
addEventListener("dragstart", event => event.preventDefault());

// The whole window is the drop target, since an unhandled drop navigates to the file.
for (const eventType of ["dragover", "dragleave", "drop"]) {
  addEventListener(eventType, event => {
    const {types, files} = event.dataTransfer;
    if (!types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", eventType === "dragover");
    if (eventType !== "drop") return;
    if (files.length === 1) scoreFile(files[0]);
    else resetOutput("Drop one file at a time.");
  });
}
