// The part of the address after "#". It is written like `view/subject?name=value`, and says what the page shows.

export function readAddress() {
  const [, view, subject, query] = location.hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)$/);
  return { view, subject: decoded(subject), query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Returns an address. Empty values of `query` are left out. */
export function address(view, subject = "", query = {}) {
  const pairs = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#${view}${subject && `/${encodeURIComponent(subject)}`}${pairs && `?${pairs}`}`;
}

/** Adds what a view now shows to the browser's history, without opening the view again. */
export function addToHistory(shown) {
  if (shown !== location.hash) history.pushState(null, "", shown);
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
