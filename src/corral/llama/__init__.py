"""libllama behind checked calls. A bad argument aborts the process, so nothing else imports the binding."""
