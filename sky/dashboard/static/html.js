// The template tag that every view uses. It makes text nodes of all values, so a user's text never becomes markup.

import htm from "htm";
import { h } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";

export const html = htm.bind(h);

/** A value that is shared by the whole page. A component that calls `use` is drawn again when it changes. */
export function createStore(value) {
  const listeners = new Set();
  return {
    get: () => value,
    set(next) {
      value = next;
      for (const listener of listeners) listener(next);
    },
    use() {
      const [current, setCurrent] = useState(value);
      useLayoutEffect(() => {
        listeners.add(setCurrent);
        setCurrent(value);
        return () => listeners.delete(setCurrent);
      }, []);
      return current;
    },
  };
}
