export const scale = () => [];
