%% This module finds a sidecar's login among the broker's connections, and checks its permissions. It asks with the
%% login of a live channel, so the answer is right for every authentication backend.
-module(rights).
-export([refused/2]).

%% Returns the sidecar's user, and those of the permissions that the user lacks. Returns null if no node has a
%% channel of that sidecar.
refused(#{<<"instance">> := Instance, <<"permissions">> := Permissions}, Nodes) ->
    Answers = [erpc:call(Node, fun() -> check(channels(Instance), Permissions) end) || Node <- Nodes],
    hd([Answer || Answer <- Answers, Answer =/= null] ++ [null]).

channels(Instance) ->
    [Channel || {Channel, Facts} <- ets:tab2list(channel_created),
                {_, Connection} <- ets:lookup(connection_created, proplists:get_value(connection, Facts)),
                lists:member({<<"instance">>, longstr, Instance},
                             proplists:get_value(client_properties, Connection, []))].

check([], _) ->
    null;
check([Channel | Others], Permissions) ->
    try sys:get_state(Channel) of
        Server ->
            [User] = [rabbit_channel:get_user(State) || State <- [Server | tuple_to_list(Server)], is_channel(State)],
            #{user => element(2, User), refused => [Wanted || Wanted <- Permissions, not may(User, Wanted)]}
    catch
        exit:_ -> check(Others, Permissions)
    end.

is_channel(State) when element(1, State) =:= ch -> true;
is_channel(_) -> false.

may(User, #{<<"vhost">> := VHost, <<"kind">> := Kind, <<"name">> := Name, <<"access">> := Access}) ->
    Resource = {resource, VHost, binary_to_atom(Kind), Name},
    try
        rabbit_access_control:check_resource_access(User, Resource, binary_to_atom(Access), #{}) =:= ok
    catch
        exit:_ -> false
    end.
