"""The collectors, each of which takes one kind of reading, and the budgets that pace them. Of
`record`, this package may import only `processes`, `helpers` and `launch`."""
