const getElement = id => document.getElementById(id);

// Return the Authorization header for the token field, or no headers if it is absent or empty.
function getAuthorizationHeaders() {
  const token = getElement("token")?.value.trim();
  return token ? {Authorization: `Bearer ${token}`} : {};
}

// Call fetch with the token. fetch reports an unreadable file and a network failure identically.
function sendRequest(url, options = {}) {
  return fetch(url, {...options, headers: getAuthorizationHeaders()}).catch(() => {
    throw new Error("The file cannot be read, or the server is unreachable.");
  });
}
