/* mimalloc gives freed memory back to the system only while it is being called, so an idle target would keep it. */
#pragma once

/* App thread. From now on, the reactors call it every few seconds. */
void heap_start_trimming(void);
