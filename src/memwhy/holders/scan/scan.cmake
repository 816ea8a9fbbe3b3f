# The inner loops of the walk. Only memwhy's helper loads this, never the job.
file(GLOB scan_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_library(holders-scan MODULE ${scan_sources})
target_compile_definitions(holders-scan PRIVATE _GNU_SOURCE)
target_compile_options(holders-scan PRIVATE -O2 -Wall -Wextra $<$<BOOL:${MEMWHY_WERROR}>:-Werror>)
install(TARGETS holders-scan LIBRARY DESTINATION memwhy)
