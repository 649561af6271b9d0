
/** Images from the server. A search may have to wait until all captions have been read. */
const dataset = {
  grid: (query) => request(`grid?${query}`, null, 300),
  details: (id) => request(`details?${new URLSearchParams({ id })}`, null, 60),
  compared: (ids, sets) => request(`compare?${new URLSearchParams([...ids.map((id) => ["id", id]), ...sets.map((name) => ["set", name])])}`, null, 60),
  commands: (query) => request(`commands?${query}`, null, 60),
  ids: (query) => request(`ids?${query}`, null, 300),
  version: (touched) => request(touched ? "version?touched=1" : "version"),
  /** An address, and the part of the image that it has: all of it, or as much as there is of `wanted`. */
  pixels({ image_id: id, version, width, height }, size, wanted) {
    const query = new URLSearchParams({ id, v: version, size });
    if (!wanted) return { url: `image?${query}`, frame: [0, 0, width, height] };
    const [x, y, w, h] = wanted, [left, top] = [Math.max(0, x), Math.max(0, y)];
    const [right, bottom] = [Math.min(width, x + w), Math.min(height, y + h)];
    query.set("window", [left / width, top / height, right / width, bottom / height].map((share) => share.toFixed(6)));
    return { url: `image?${query}`, frame: [left, top, right - left, bottom - top] };
  },
};
