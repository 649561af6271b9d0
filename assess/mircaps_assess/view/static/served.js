
/** Images from the server. */
const dataset = {
  grid: (query) => request(`grid?${query}`),
  details: (id) => request(`details?${new URLSearchParams({ id })}`),
  imageUrl: (id, small) => `image?${new URLSearchParams(small ? { id, small: 1 } : { id })}`,
};
