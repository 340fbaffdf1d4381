-- For Neovim 0.12 or later.
vim.filetype.add({ extension = { rules = "regraft", ops = "regraft", graph = "regraft" } })
vim.lsp.config("regraft", {
  cmd = { "regraft", "lsp" },
  filetypes = { "regraft" },
  root_markers = { ".git" },
  settings = { regraft = { graph = "step.graph" } },
})
vim.lsp.enable("regraft")
vim.lsp.codelens.enable()
