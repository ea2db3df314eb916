{
  global: kvfold_*;
  local: *;
};
