%% This module moves the type x-delayed-message from the old plugin to the shim, and back, while clients publish.
%%
%% A node names the type's module in three places: its registry, a persistent term for routing, and the dictionary
%% of each process that has used the type. Nothing can change the third. So the old plugin's module is replaced by
%% a *forwarder* of the same name, whose functions call the shim's.
%%
%% Every step may be repeated. A node that restarts with both plugins enabled gives the type to the old one, so
%% the old plugin stays enabled for as long as it holds a message.
-module(change_over).
-export([status/2, start_shim/2, give_to_shim/2, stop_old/2, give_to_old/2]).

%% Returns, for each node, which plugin has the type, and what is installed, enabled and running.
status(null, Nodes) ->
    [erpc:call(Node, fun status/0) || Node <- Nodes].

%% Installs, enables and starts the shim on every node. Returns once the shim's queue in each of the vhosts has a
%% consumer, which shows that xdelay will get what the shim hands over.
start_shim(#{<<"file">> := File, <<"archive">> := Archive, <<"vhosts">> := VHosts}, Nodes) ->
    on_each(Nodes, fun() ->
        installed(xdelay_shim) =:= [] andalso install(binary_to_list(File), base64:decode(Archive)),
        enable(xdelay_shim),
        start(xdelay_shim)
    end),
    Queues = [element(1, xdelay_shim_queues:ensure(VHost, any)) || VHost <- VHosts],
    [await(fun() -> has_consumer(Queue) end,
           ["xdelay does not read ", rabbit_misc:rs(Queue), ". Its log and `xdelay doctor` say why"])
     || Queue <- Queues],
    null.

%% The forwarder comes before the registry, because the shim writes notes on messages once the registry names it,
%% and the old plugin must not store those. The old plugin takes no message after this step. A channel remembers
%% the old plugin's module even if that plugin has been disabled, so every node gets the forwarder.
give_to_shim(null, Nodes) ->
    on_each(Nodes, fun() ->
        load_forwarder(),
        register_type(xdelay_shim_exchange),
        route_by(xdelay_shim_exchange),
        await_no_old_code()
    end),
    %% The shim has not heard of the bindings that were made while some node used the old plugin.
    [{xdelay_shim_topics, Node} ! rebuild || Node <- Nodes],
    null.

%% Stops and disables the old plugin, which deletes its tables. `rabbitmq-plugins disable` would also unload the
%% forwarder.
stop_old(null, Nodes) ->
    on_each(Nodes, fun() ->
        IsRunning = is_running(old_plugin()),
        owner() =:= shim andalso (is_forwarder() orelse not IsRunning)
            orelse refuse("the old plugin has the type again on ~ts, which may have restarted", [node()]),
        await_no_old_code(),
        Held = ets:info(list_to_atom(lists:concat([rabbit_delayed_message, node()])), size),
        is_integer(Held) andalso Held > 0
            andalso refuse("the old plugin on ~ts still holds ~b messages", [node(), Held]),
        is_writable(list_file()) andalso write_list(enabled() -- [old_plugin()]),
        IsRunning andalso rabbit:stop_apps([old_plugin()]),
        application:unload(old_plugin())
    end).

%% The old plugin starts behind the forwarder. Its own module comes back only when the shim has stopped writing
%% notes, and every channel has routed the message that it was working on.
give_to_old(null, Nodes) ->
    on_each(Nodes, fun() ->
        enable(old_plugin()),
        owner() =:= shim andalso load_forwarder(),
        start(old_plugin()),
        register_type(old_module()),
        rabbit_channel:refresh_interceptors(),
        is_forwarder() andalso replace_old_module(fun() -> code:load_file(old_module()) end),
        route_by(old_module())
    end).

status() ->
    State = fun(Name) ->
        #{installed => installed(Name) =/= [], enabled => lists:member(Name, enabled()), running => is_running(Name)}
    end,
    Folders = folders(),
    #{node => node(), owner => owner(), old => State(old_plugin()), shim => State(xdelay_shim),
      folder => path(hd([Folder || Folder <- Folders, is_writable(Folder)] ++ Folders)),
      list => path(list_file()),
      is_list_from_environment => os:getenv("RABBITMQ_ENABLED_PLUGINS", "") =/= ""}.

path(Name) ->
    #{name => unicode:characters_to_binary(Name), writable => is_writable(Name)}.

%% Returns the plugin that routes the type's messages on this node.
owner() ->
    Module = case {persistent_term:get('x-delayed-message', none), registered_module()} of
        {{Route, _}, {ok, _}} -> element(2, erlang:fun_info(Route, module));
        {_, {ok, Registered}} -> Registered;
        {_, {error, not_found}} -> none
    end,
    case {Module, Module =:= old_module()} of
        {none, _} -> nobody;
        {xdelay_shim_exchange, _} -> shim;
        {_, true} -> case is_forwarder() of true -> shim; false -> old end;
        {_, false} -> other
    end.

registered_module() ->
    rabbit_registry:lookup_module(exchange, 'x-delayed-message').

register_type(Module) ->
    registered_module() =:= {ok, Module} orelse rabbit_registry:register(exchange, <<"x-delayed-message">>, Module).

%% Registering erases the term, and a process that finds it missing writes the module that it remembers. Such a
%% write may still be under way, so the term is set until it stays.
route_by(Module) ->
    Route = {fun Module:route/3, 3},
    persistent_term:put('x-delayed-message', Route),
    timer:sleep(200),
    persistent_term:get('x-delayed-message', none) =:= Route orelse route_by(Module).

%% Other boot steps of the old plugin refer to its module's step by name, so the forwarder has that step too. It
%% has no cleanup, which is what would unregister the type.
load_forwarder() ->
    Step = {old_module(), [{mfa, {rabbit_registry, register, [exchange, <<"x-delayed-message">>, xdelay_shim_exchange]}},
                           {requires, rabbit_registry}, {enables, recovery}]},
    Functions = [Function || {Name, _} = Function <- xdelay_shim_exchange:module_info(exports), Name =/= module_info],
    Attributes = [{module, old_module()}, {behaviour, rabbit_exchange_type}, {rabbit_boot_step, Step},
                  {export, Functions}],
    {ok, _, Code} = compile:forms([{attribute, 0, Key, Value} || {Key, Value} <- Attributes]
                                  ++ lists:map(fun forward/1, Functions), [return_errors]),
    is_forwarder() orelse replace_old_module(fun() -> code:load_binary(old_module(), "xdelay", Code) end).

forward({Name, Arity}) ->
    Arguments = [{var, 0, list_to_atom([$A + Position])} || Position <- lists:seq(1, Arity)],
    Call = {call, 0, {remote, 0, {atom, 0, xdelay_shim_exchange}, {atom, 0, Name}}, Arguments},
    {function, 0, Name, Arity, [{clause, 0, Arguments, [], [Call]}]}.

is_forwarder() ->
    code:is_loaded(old_module()) =:= {file, "xdelay"}.

%% Loading a module kills every process that still runs the version before the current one.
replace_old_module(Load) ->
    await_no_old_code(),
    {module, _} = Load().

%% A process that entered the old plugin's module before the forwarder came may still store a message.
await_no_old_code() ->
    await(fun() -> code:soft_purge(old_module()) end,
          io_lib:format("a publisher on ~ts still waits for the old plugin", [node()])).

%% The broker's own folder comes last, because an upgrade replaces it.
folders() ->
    Separator = case os:type() of {win32, _} -> ";"; _ -> ":" end,
    All = string:lexemes(rabbit_plugins:plugins_dir(), Separator),
    {Own, Others} = lists:partition(fun(Folder) -> filelib:wildcard("rabbit_common-*", Folder) =/= [] end, All),
    Others ++ Own.

install(File, Archive) ->
    [Folder | _] = lists:filter(fun is_writable/1, folders()),
    write(filename:join(Folder, File), Archive).

%% A plugin's record has its name, its kind (`ez` or `dir`) and its location in these places.
installed(Name) ->
    Plugins = rabbit_plugins:list(rabbit_plugins:plugins_dir()),
    [{element(5, Plugin), element(7, Plugin)} || Plugin <- Plugins, element(2, Plugin) =:= Name].

enable(Name) ->
    write_list(enabled() ++ ([Name] -- enabled())).

enabled() ->
    rabbit_plugins:read_enabled(list_file()).

write_list(Names) ->
    Names =:= enabled() orelse write(list_file(), io_lib:format("~w.~n", [Names])).

list_file() ->
    rabbit_plugins:enabled_plugins_file().

%% `rabbitmq-plugins enable` would also start and stop every other plugin that was changed with --offline.
start(Name) ->
    is_running(Name) orelse begin
        [Folder] = [unpack(Kind, Location) || {Kind, Location} <- installed(Name)],
        true = code:add_patha(Folder),
        ok = rabbit:start_apps([Name])
    end.

%% Returns the folder that has the plugin's modules.
unpack(dir, Folder) ->
    filename:join(Folder, "ebin");
unpack(ez, Archive) ->
    {ok, Files} = zip:unzip(Archive, [{cwd, rabbit_plugins:plugins_expand_dir()}]),
    hd([filename:dirname(File) || File <- Files, filename:extension(File) =:= ".app"]).

is_running(Name) ->
    lists:keymember(Name, 1, application:which_applications()).

has_consumer(Queue) ->
    case xdelay_shim_queues:stat(Queue) of
        {ok, _, Consumers} -> Consumers > 0;
        _ -> false
    end.

is_writable(Path) ->
    case file:read_file_info(Path) of
        {ok, Info} -> element(4, Info) =:= read_write;
        {error, enoent} -> is_writable(filename:dirname(filename:absname(Path)));
        {error, _} -> false
    end.

%% A file is replaced in one step if possible. One that is mounted into a container can only be overwritten.
write(File, Content) ->
    Draft = File ++ ".xdelay",
    _ = filelib:ensure_dir(File),
    Outcome = case file:write_file(Draft, Content, [sync]) of
        ok -> file:rename(Draft, File) =:= ok orelse file:write_file(File, Content, [sync]);
        {error, Denied} when Denied =:= eacces; Denied =:= erofs -> file:write_file(File, Content, [sync]);
        Error -> Error
    end,
    _ = file:delete(Draft),
    case Outcome of
        {error, Cause} -> refuse("~ts cannot write ~ts: ~ts", [node(), File, file:format_error(Cause)]);
        _ -> true
    end.

%% A step goes on when its `rabbitmqctl` is killed, so the lock keeps the next run from overlapping it.
on_each(Nodes, Step) ->
    [erpc:call(Node, fun() -> global:trans({xdelay_migrate, self()}, Step, [node()]) end) || Node <- Nodes],
    null.

await(Condition, Failure) ->
    Deadline = erlang:monotonic_time(second) + 60,
    Retry = fun Retry() ->
        Condition() orelse begin
            erlang:monotonic_time(second) < Deadline orelse throw(Failure),
            timer:sleep(50),
            Retry()
        end
    end,
    Retry().

refuse(Format, Values) ->
    throw(io_lib:format(Format, Values)).

old_plugin() -> rabbitmq_delayed_message_exchange.
old_module() -> rabbit_exchange_type_delayed_message.
