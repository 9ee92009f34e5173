// A replacer for JSON.stringify, which keeps base64 images from filling the page.
function truncateDataUrl(_key, value) {
  return String(value).startsWith("data:") ? `${value.slice(0, 40)}…` : value;
}

// Send the request that `form` describes, and show the response and the equivalent curl command.
async function submitForm(form) {
  const setText = (selector, text) => { form.querySelector(selector).textContent = text; };
  const {method, path} = form.dataset;
  const body = form.querySelector("[type=file]")?.files[0];
  const url = new URL(`.${path}`, location);
  url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  const tokenArgument = getElement("token") ? " -H 'Authorization: Bearer TOKEN'" : "";
  const bodyArgument = body ? " --data-binary @FILE" : "";
  setText(".command", `curl${tokenArgument}${bodyArgument} '${url}'`);
  setText("[role=status]", "Sending…");
  setText(".response", "");
  try {
    const response = await sendRequest(url, {method, body});
    const responseBody = await response.json().catch(() => ({}));
    setText(".response", JSON.stringify(responseBody, truncateDataUrl, 2));
    setText("[role=status]", `Status ${response.status}`);
  } catch (error) {
    setText("[role=status]", error.message);
  }
}

for (const form of document.forms) {
  form.addEventListener("submit", async event => {
    event.preventDefault();
    // The responses to concurrent requests could arrive out of order.
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    await submitForm(form);
    form.ariaBusy = "false";
  });
}
