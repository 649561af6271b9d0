
/** Images from the server. */
const dataset = {
  grid: (query) => request(`grid?${query}`, null, 120),
  details: (id) => request(`details?${new URLSearchParams({ id })}`),
  imageUrl: (id, small) => `image?${new URLSearchParams(small ? { id, small: 1 } : { id })}`,
};
